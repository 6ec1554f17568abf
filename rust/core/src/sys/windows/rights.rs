//! Who may use a new directory or event.

use std::io;
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::OnceLock;

use windows_sys::Win32::Foundation::{FALSE, LocalFree};
use windows_sys::Win32::Security::Authorization::{
    ConvertSidToStringSidA, ConvertStringSecurityDescriptorToSecurityDescriptorW as parse,
    SDDL_REVISION_1,
};
use windows_sys::Win32::Security::{
    GetTokenInformation, SECURITY_ATTRIBUTES, TOKEN_QUERY, TOKEN_USER, TokenUser,
};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, OpenProcessToken};

use super::checked;

/// The address of a security descriptor, which is never freed.
pub struct Rights(usize);

impl Rights {
    /// `rules` are in the Security Descriptor Definition Language.
    pub fn new(rules: &str) -> Self {
        let (rules, mut made) = (rules.encode_utf16().chain([0]).collect::<Vec<_>>(), null_mut());
        // SAFETY: the text ends with a zero, and the size may be left out.
        checked(unsafe { parse(rules.as_ptr(), SDDL_REVISION_1, &raw mut made, null_mut()) })
            .expect("the rules are valid");
        Self(made.expose_provenance())
    }

    pub fn attributes(&self) -> SECURITY_ATTRIBUTES {
        SECURITY_ATTRIBUTES {
            nLength: size_of::<SECURITY_ATTRIBUTES>() as u32,
            lpSecurityDescriptor: with_exposed_provenance_mut(self.0),
            bInheritHandle: FALSE,
        }
    }
}

/// For a folder and all in it: this user, the administrators and the system.
///
/// The user is named, since "the owner" of a file that an elevated process makes is somebody else.
pub fn private() -> io::Result<&'static Rights> {
    static PRIVATE: OnceLock<Rights> = OnceLock::new();
    if let Some(known) = PRIVATE.get() {
        return Ok(known);
    }
    let rules = format!("D:P(A;OICI;FA;;;{})(A;OICI;FA;;;BA)(A;OICI;FA;;;SY)", user()?);
    Ok(PRIVATE.get_or_init(|| Rights::new(&rules)))
}

/// The security identifier of this process's user, as text.
fn user() -> io::Result<String> {
    // A `TOKEN_USER`, and after it an identifier of at most 68 bytes.
    let mut found = [0_usize; 32];
    let (place, mut size) = (found.as_mut_ptr(), size_of_val(&found) as u32);
    let (mut token, mut text) = (null_mut(), null_mut());
    // SAFETY: each call fills in what the next one reads, and what they allocate is freed once.
    unsafe {
        checked(OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &raw mut token))?;
        let token = OwnedHandle::from_raw_handle(token);
        let token = token.as_raw_handle();
        checked(GetTokenInformation(token, TokenUser, place.cast(), size, &raw mut size))?;
        checked(ConvertSidToStringSidA((*place.cast::<TOKEN_USER>()).User.Sid, &raw mut text))?;
        let user = std::ffi::CStr::from_ptr(text.cast()).to_string_lossy().into_owned();
        LocalFree(text.cast());
        Ok(user)
    }
}

//! Who may use a new directory or event.

use std::ptr::{null_mut, with_exposed_provenance_mut};

use windows_sys::Win32::Foundation::FALSE;
use windows_sys::Win32::Security::Authorization::{
    ConvertStringSecurityDescriptorToSecurityDescriptorW as parse, SDDL_REVISION_1,
};
use windows_sys::Win32::Security::SECURITY_ATTRIBUTES;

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

//! stowq's extension module. It converts, releases the GIL and maps errors, and decides nothing.
//! Its types and docstrings are in `_native.pyi`.

mod arguments;
mod calls;
mod detached;
mod events;
mod files;
mod internals;
mod item;
mod locks;
mod message;
mod queue;
mod reader;
mod record;
mod reports;
mod retry;
mod time;
mod tools;
mod values;

use pyo3::panic::PanicException;
use pyo3::prelude::*;
use pyo3::types::{PyMapping, PyTuple};

/// The core and PyO3 set their caches up at first use, without the GIL. A child forked just then
/// would hang on them, so the import makes that first use.
fn prepare_for_forks(py: Python<'_>) -> PyResult<()> {
    stowq_core::prepare_for_forks();
    py.get_type::<PanicException>();
    py.get_type::<PyMapping>();
    let _ = PyTuple::empty(py).try_iter()?.size_hint();
    calls::is_under_gevent(py).map(drop)
}

#[pymodule(gil_used = false)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    prepare_for_forks(module.py())?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("PORTABLE", cfg!(feature = "portable"))?;
    module.add("DEBUG_BUILD", cfg!(debug_assertions))?;
    module.add_class::<events::SharedEvent>()?;
    module.add_class::<internals::Internals>()?;
    module.add_class::<locks::Mutex>()?;
    module.add_class::<locks::NamedLock>()?;
    module.add_class::<item::Item>()?;
    module.add_class::<item::Prepared>()?;
    module.add_class::<message::Batch>()?;
    module.add_class::<message::Message>()?;
    module.add_class::<queue::Queue>()?;
    module.add_class::<reader::Reader>()?;
    module.add_class::<reader::Replay>()?;
    module.add_class::<record::DeadLetter>()?;
    module.add_class::<record::Offer>()?;
    module.add_class::<record::Record>()?;
    module.add_class::<retry::Retry>()?;
    module.add_function(wrap_pyfunction!(calls::is_under_gevent, module)?)?;
    module.add_function(wrap_pyfunction!(locks::holds_a_lock, module)?)?;
    module.add_function(wrap_pyfunction!(files::check_file_system, module)?)?;
    module.add_function(wrap_pyfunction!(files::make_directories, module)?)?;
    module.add_function(wrap_pyfunction!(files::make_shared, module)?)?;
    module.add_function(wrap_pyfunction!(files::share, module)?)?;
    module.add_function(wrap_pyfunction!(message::ack_together, module)?)?;
    module.add_function(wrap_pyfunction!(time::seconds, module)?)?;
    module.add_function(wrap_pyfunction!(time::timeout_seconds, module)?)?;
    module.add_function(wrap_pyfunction!(tools::backup, module)?)?;
    module.add_function(wrap_pyfunction!(tools::repair, module)?)?;
    module.add_function(wrap_pyfunction!(tools::verify, module)?)?;
    pyo3::types::PySequence::register::<message::Batch>(module.py())
}

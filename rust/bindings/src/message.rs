//! What a reader holds: `Message` and `Batch`.

use std::sync::{Arc, OnceLock};

use pyo3::exceptions::PyOSError;
use pyo3::exceptions::{PyException, PyIndexError, PyStopIteration};
use pyo3::prelude::*;
use pyo3::types::{PyIterator, PyList, PySlice, PyString, PyTuple};
use stowq_core::{Claim, Delay, Error, Loan, Reason, Verdict, Which};

use crate::arguments::{Object, Optional};
use crate::calls::load;
use crate::calls::{attempt, call, raised};
use crate::detached::Detached;
use crate::record::Record;
use crate::time;
use crate::values::Values;

/// An error's text and traceback.
struct Description(String, Option<String>);

impl Description {
    fn of(py: Python<'_>, error: Option<&Object<'_>>) -> PyResult<Self> {
        let reports = match (load(py, "stowq._reports"), error) {
            // With no descriptor to spare, a bare text is better than a message that stays held.
            (Err(cause), Some(error)) if cause.is_instance_of::<PyOSError>(py) => {
                return Ok(Self(format!("{error:?}"), None));
            }
            (reports, _) => reports?,
        };
        let (text, traceback): (Bound<'_, PyString>, Option<Bound<'_, PyString>>) =
            reports.call_method1("describe", (error,))?.extract()?;
        Ok(Self(text.to_string_lossy().into(), traceback.map(|text| text.to_string_lossy().into())))
    }

    fn reason(&self) -> Reason<'_> {
        Reason { error: &self.0, traceback: self.1.as_deref() }
    }
}

/// What a call settles. An empty batch has no claim.
#[derive(Clone, Copy)]
struct Held<'a>(Option<&'a Claim>, Which);

impl Held<'_> {
    fn settle(self, py: Python<'_>, verdict: Verdict<'_>) -> PyResult<()> {
        self.0.map_or(Ok(()), |claim| call(py, |wait| claim.settle(self.1, verdict, wait)))
    }

    fn nack(
        self,
        py: Python<'_>,
        error: Option<&Object<'_>>,
        delay: Option<&Object<'_>>,
    ) -> PyResult<()> {
        let delay = delay.map(|delay| time::delay("delay", delay)).transpose()?;
        self.settle(py, Verdict::Nack(Description::of(py, error)?.reason(), delay))
    }

    fn release(self, py: Python<'_>, delay: Optional<'_>) -> PyResult<()> {
        let delay =
            delay.0.filter(|delay| !delay.is_none()).map(|delay| time::delay("delay", &delay));
        self.settle(py, Verdict::Release(delay.transpose()?.unwrap_or(Delay::For(0))))
    }

    fn exit(self, py: Python<'_>, error: Option<&Object<'_>>) -> PyResult<()> {
        let Self(Some(claim), which) = self else { return Ok(()) };
        if matches!(which, Which::One(index) if claim.is_settled(index)) {
            return Ok(());
        }
        let Some(error) = error else { return self.settle(py, Verdict::Ack) };
        let failure =
            error.is_instance_of::<PyException>().then(|| Description::of(py, Some(error)));
        let failure = failure.transpose()?;
        let verdict = failure.as_ref().map(|failure| Verdict::Nack(failure.reason(), None));
        let verdict = verdict.unwrap_or(Verdict::Release(Delay::For(0)));
        match attempt(py, None, |wait| claim.settle(which, verdict, wait))? {
            // It has gone back already, and the block's own exception says more.
            Ok(()) | Err(Error::LeaseLost(_) | Error::Closed) => Ok(()),
            Err(other) => Err(raised(py, &other)),
        }
    }
}

/// An awaitable whose result is there already.
#[pyclass(module = "stowq._native", frozen)]
struct Done(Py<PyAny>);

#[pymethods]
impl Done {
    fn __await__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<()> {
        Err(PyStopIteration::new_err((self.0.clone_ref(py),)))
    }
}

#[pyclass(module = "stowq", frozen, extends = Record)]
pub struct Message {
    claim: Detached<Arc<Claim>>,
    index: usize,
}

impl Message {
    pub fn new<'py>(
        py: Python<'py>,
        claim: Arc<Claim>,
        index: usize,
        values: &Arc<Values>,
    ) -> PyResult<Bound<'py, Self>> {
        let record = Record::new(claim.record(index), values);
        Bound::new(
            py,
            PyClassInitializer::from(record).add_subclass(Self { claim: claim.into(), index }),
        )
    }

    fn held(&self) -> Held<'_> {
        Held(Some(&self.claim), Which::One(self.index))
    }
}

/// Acks those of `messages` that it can with a write for each reader, and gives the others' indexes.
#[pyfunction]
pub fn ack_together(py: Python<'_>, messages: Vec<Object<'_>>) -> PyResult<Vec<usize>> {
    fn place<'a>(message: &'a Object<'_>) -> Option<(&'a Claim, usize)> {
        message.cast::<Message>().ok().map(|it| (&**it.get().claim, it.get().index))
    }
    let mut left: Vec<_> = messages.iter().filter_map(place).collect();
    while let Some(&(first, _)) = left.first() {
        let own: Vec<_> = left.extract_if(.., |(claim, _)| claim.has_reader_of(first)).collect();
        // The caller meets the error, if it lasts, when it acks these one by one.
        let _ = attempt(py, None, |wait| Claim::ack_held(&own, wait))?;
    }
    let is_settled = |it| place(it).is_some_and(|(claim, index)| claim.is_settled(index));
    Ok((0..messages.len()).filter(|&at| !is_settled(&messages[at])).collect())
}

#[pymethods]
impl Message {
    #[getter]
    fn attempt(&self) -> u32 {
        self.claim.attempt(self.index)
    }

    #[getter]
    fn _loan(&self) -> (u64, u64, u64) {
        let Loan { position, token, stamp } = self.claim.loan(self.index);
        (position, token, stamp)
    }

    #[getter]
    fn _settled(&self) -> bool {
        !self.claim.is_held(self.index)
    }

    fn ack(&self, py: Python<'_>) -> PyResult<()> {
        self.held().settle(py, Verdict::Ack)
    }

    fn _try_ack(&self, py: Python<'_>) -> PyResult<bool> {
        call(py, |_| match self.claim.try_settle(Which::One(self.index), Verdict::Ack) {
            Err(Error::Busy(_)) => Ok(false),
            settled => settled.map(|()| true),
        })
    }

    #[pyo3(signature = (error = None, *, delay = None))]
    fn nack(
        &self,
        py: Python<'_>,
        error: Option<&Object<'_>>,
        delay: Option<&Object<'_>>,
    ) -> PyResult<()> {
        self.held().nack(py, error, delay)
    }

    #[pyo3(signature = (*, delay = Optional::LEFT_OUT), text_signature = "($self, *, delay=0)")]
    fn release(&self, py: Python<'_>, delay: Optional<'_>) -> PyResult<()> {
        self.held().release(py, delay)
    }

    #[pyo3(signature = (error = None))]
    fn reject(&self, py: Python<'_>, error: Option<&Object<'_>>) -> PyResult<()> {
        self.held().settle(py, Verdict::Reject(Description::of(py, error)?.reason()))
    }

    fn extend(&self, py: Python<'_>, lease: &Object<'_>) -> PyResult<()> {
        self.held().settle(py, Verdict::Extend(time::lease(lease)?))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (kind, error, _traceback, /))]
    fn __exit__(
        &self,
        kind: &Object<'_>,
        error: Option<&Object<'_>>,
        _traceback: &Object<'_>,
    ) -> PyResult<()> {
        self.held().exit(kind.py(), error)
    }

    fn __aenter__(this: Py<Self>) -> Done {
        Done(this.into_any())
    }

    #[pyo3(signature = (kind, error, _traceback, /))]
    fn __aexit__(
        &self,
        kind: &Object<'_>,
        error: Option<&Object<'_>>,
        _traceback: &Object<'_>,
    ) -> PyResult<Done> {
        self.held().exit(kind.py(), error).map(|()| Done(kind.py().None()))
    }
}

#[pyclass(module = "stowq", frozen, generic, sequence)]
pub struct Batch {
    claim: Option<Detached<Arc<Claim>>>,
    codec: Arc<Values>,
    /// Made when one of them is first asked for.
    messages: OnceLock<Py<PyTuple>>,
}

impl Batch {
    pub fn new(claim: Option<Arc<Claim>>, values: &Arc<Values>) -> Self {
        Self {
            claim: claim.map(Detached::from),
            codec: Arc::clone(values),
            messages: OnceLock::new(),
        }
    }

    fn held(&self) -> Held<'_> {
        Held(self.claim.as_ref().map(|claim| &***claim), Which::Rest)
    }

    fn messages<'py>(&self, py: Python<'py>) -> PyResult<&Bound<'py, PyTuple>> {
        if self.messages.get().is_none() {
            let each = self.claim.iter().flat_map(|claim| {
                (0..claim.len())
                    .map(move |index| Message::new(py, Arc::clone(claim), index, &self.codec))
            });
            let _ =
                self.messages.set(PyTuple::new(py, each.collect::<PyResult<Vec<_>>>()?)?.unbind());
        }
        Ok(self.messages.get().expect("it was just set").bind(py))
    }
}

#[pymethods]
impl Batch {
    fn __len__(&self) -> usize {
        self.claim.as_ref().map_or(0, |claim| claim.len())
    }

    fn __getitem__<'py>(&self, index: &Object<'py>) -> PyResult<Object<'py>> {
        let (py, messages) = (index.py(), self.messages(index.py())?);
        match messages.as_any().get_item(index) {
            Ok(part) if index.is_instance_of::<PySlice>() => {
                Ok(part.cast::<PyTuple>()?.to_list().into_any())
            }
            Err(error) if error.is_instance_of::<PyIndexError>(py) => {
                Err(PyIndexError::new_err("batch index out of range"))
            }
            other => other,
        }
    }

    fn __iter__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyIterator>> {
        self.messages(py)?.try_iter()
    }

    fn __contains__(&self, value: &Object<'_>) -> PyResult<bool> {
        self.messages(value.py())?.contains(value)
    }

    #[pyo3(signature = (*args))]
    fn index<'py>(&self, args: &Bound<'py, PyTuple>) -> PyResult<Object<'py>> {
        self.messages(args.py())?.call_method1("index", args)
    }

    #[pyo3(signature = (value, /))]
    fn count(&self, value: &Object<'_>) -> PyResult<usize> {
        self.__contains__(value).map(usize::from)
    }

    #[getter]
    fn values<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        let mut values = Vec::with_capacity(self.__len__());
        for record in self.claim.iter().flat_map(|claim| claim.views()) {
            values.push(self.codec.decode(py, record)?);
        }
        PyList::new(py, values)
    }

    #[getter]
    fn positions(&self) -> Vec<u64> {
        self.claim.iter().flat_map(|claim| claim.views()).map(|record| record.position()).collect()
    }

    fn ack(&self, py: Python<'_>) -> PyResult<()> {
        self.held().settle(py, Verdict::Ack)
    }

    #[pyo3(signature = (error = None, *, delay = None))]
    fn nack(
        &self,
        py: Python<'_>,
        error: Option<&Object<'_>>,
        delay: Option<&Object<'_>>,
    ) -> PyResult<()> {
        self.held().nack(py, error, delay)
    }

    #[pyo3(signature = (*, delay = Optional::LEFT_OUT), text_signature = "($self, *, delay=0)")]
    fn release(&self, py: Python<'_>, delay: Optional<'_>) -> PyResult<()> {
        self.held().release(py, delay)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (kind, error, _traceback, /))]
    fn __exit__(
        &self,
        kind: &Object<'_>,
        error: Option<&Object<'_>>,
        _traceback: &Object<'_>,
    ) -> PyResult<()> {
        self.held().exit(kind.py(), error)
    }

    fn __aenter__(this: Py<Self>) -> Done {
        Done(this.into_any())
    }

    #[pyo3(signature = (kind, error, _traceback, /))]
    fn __aexit__(
        &self,
        kind: &Object<'_>,
        error: Option<&Object<'_>>,
        _traceback: &Object<'_>,
    ) -> PyResult<Done> {
        self.held().exit(kind.py(), error).map(|()| Done(kind.py().None()))
    }

    fn __repr__(&self) -> String {
        format!("<stowq.Batch of {}>", self.__len__())
    }
}

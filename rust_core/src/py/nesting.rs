use pyo3::prelude::*;

/// A scan of this many bytes takes up to a millisecond.
const DETACH_FROM: usize = 1 << 20;

#[pyfunction]
pub fn nests_deeper(py: Python<'_>, json: &[u8], limit: usize) -> bool {
    let scan = || crate::nesting::nests_deeper(json, limit);
    if json.len() < DETACH_FROM { scan() } else { py.detach(scan) }
}

#[pyfunction]
pub fn count_items(py: Python<'_>, json: &[u8]) -> usize {
    py.detach(|| crate::nesting::count_items(json))
}

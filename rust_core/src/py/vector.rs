//! A vector of floats, kept out of Python objects from the worker to the client.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use prost::encoding;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::vector;

#[pyclass(frozen, module = "smg._core")]
pub struct Vector(Vec<f32>);

#[pymethods]
impl Vector {
    #[new]
    fn new(values: Vec<f32>) -> Self {
        Self(values)
    }

    #[staticmethod]
    fn from_protobuf(message: &[u8], field: u32) -> PyResult<Self> {
        vector::from_protobuf(message, field).map(Self).map_err(|error| PyValueError::new_err(error.to_string()))
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn is_finite(&self) -> bool {
        self.0.iter().all(|value| value.is_finite())
    }

    fn shortened(&self, dimensions: usize) -> Self {
        Self(vector::shortened(&self.0, dimensions))
    }

    fn tolist(&self) -> &[f32] {
        &self.0
    }

    fn to_json<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        let mut json = Vec::with_capacity(self.0.len() * 14 + 2);
        _ = serde_json::to_writer(&mut json, &self.0);
        PyBytes::new(py, &json)
    }

    fn to_base64(&self) -> String {
        STANDARD.encode(vector::little_endian(&self.0))
    }

    fn to_protobuf<'py>(&self, py: Python<'py>, field: u32) -> Bound<'py, PyBytes> {
        let mut message = Vec::with_capacity(self.0.len() * 4 + 16);
        encoding::float::encode_packed(field, &self.0, &mut message);
        PyBytes::new(py, &message)
    }
}

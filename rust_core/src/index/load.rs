//! The work that this process has in flight on a target.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::Slot;

#[derive(Clone, Copy, Default)]
pub struct Load {
    pub requests: usize,
    /// Uncached prompt tokens of the requests that have no first token yet.
    pub prefill: usize,
}

/// Shared with the leases, so that one may outlive its target.
#[derive(Default)]
pub struct InFlight {
    requests: AtomicUsize,
    prefill: AtomicUsize,
}

impl InFlight {
    pub fn load(&self) -> Load {
        Load { requests: self.requests.load(Relaxed), prefill: self.prefill.load(Relaxed) }
    }
}

/// One request's share of a target's load, given back on release or drop.
pub struct Lease {
    pub slot: Slot,
    pub predicted_cached: usize,
    in_flight: Arc<InFlight>,
    prefill: AtomicUsize,
    held: AtomicBool,
}

impl Lease {
    pub(super) fn new(slot: Slot, in_flight: Arc<InFlight>, prompt: usize, predicted_cached: usize) -> Self {
        let prefill = prompt.saturating_sub(predicted_cached);
        in_flight.requests.fetch_add(1, Relaxed);
        in_flight.prefill.fetch_add(prefill, Relaxed);
        Self { slot, predicted_cached, in_flight, prefill: prefill.into(), held: true.into() }
    }

    pub fn prefilled(&self) {
        self.in_flight.prefill.fetch_sub(self.prefill.swap(0, Relaxed), Relaxed);
    }

    pub fn release(&self) {
        self.prefilled();
        if self.held.swap(false, Relaxed) {
            self.in_flight.requests.fetch_sub(1, Relaxed);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.release();
    }
}

//! The socket that `h2` believes it has: two buffers, which the connection's owner fills and empties.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// A large request leaves in pieces of this size, which stay in the CPU's cache.
const MAX_OUTBOUND: usize = 256 << 10;

#[derive(Default)]
struct Buffers {
    inbound: Bytes,
    outbound: Vec<u8>,
}

/// It registers no wakers: the owner polls after every change.
#[derive(Clone, Default)]
pub struct Pipe(Arc<Mutex<Buffers>>);

impl Pipe {
    pub fn put_inbound(&self, data: Bytes) {
        let inbound = &mut self.0.lock().inbound;
        *inbound = if inbound.is_empty() { data } else { [&inbound[..], &data[..]].concat().into() };
    }

    pub fn take_outbound<T>(&self, take: impl FnOnce(&[u8], bool) -> T) -> T {
        let outbound = &mut self.0.lock().outbound;
        let taken = take(outbound, outbound.len() >= MAX_OUTBOUND);
        outbound.clear();
        taken
    }
}

impl AsyncRead for Pipe {
    fn poll_read(self: Pin<&mut Self>, _: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let inbound = &mut self.0.lock().inbound;
        if inbound.is_empty() {
            return Poll::Pending;
        }
        let count = inbound.len().min(buffer.remaining());
        buffer.put_slice(&inbound[..count]);
        inbound.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Pipe {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let outbound = &mut self.0.lock().outbound;
        let count = data.len().min(MAX_OUTBOUND.saturating_sub(outbound.len()));
        outbound.extend_from_slice(&data[..count]);
        if count == 0 && !data.is_empty() { Poll::Pending } else { Poll::Ready(Ok(count)) }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

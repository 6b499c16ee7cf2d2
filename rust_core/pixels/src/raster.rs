//! A decoded image, and the changes of geometry that model families ask for.

use bytes::Bytes;

use crate::Error;
use crate::resample::{self, Axis, Filter};

/// Red, green, blue and a spare byte: Pillow's own layout, and the one that vectorizes best.
pub type Pixel = [u8; 4];

const MOST_PIXELS: usize = 1 << 28;

#[derive(Clone)]
pub struct Raster {
    width: usize,
    height: usize,
    bytes: Bytes,
}

fn area(width: usize, height: usize) -> Result<usize, Error> {
    width.checked_mul(height).filter(|area| (1..=MOST_PIXELS).contains(area)).ok_or(Error::Size(width, height))
}

impl Raster {
    pub fn new(width: usize, height: usize, bytes: Bytes) -> Result<Self, Error> {
        let fits = area(width, height)? * size_of::<Pixel>() == bytes.len();
        fits.then_some(Self { width, height, bytes }).ok_or(Error::Size(width, height))
    }

    pub fn size(&self) -> (usize, usize) {
        (self.width, self.height)
    }

    pub fn row(&self, y: usize) -> &[Pixel] {
        &self.bytes.as_chunks().0[y * self.width..][..self.width]
    }

    /// Each axis's pass rounds and clips, so their order moves sharp edges by many levels. The caller chooses it.
    pub fn resize(&self, width: usize, height: usize, filter: Filter, height_first: bool) -> Result<Self, Error> {
        let between = if height_first { (self.width, height) } else { (width, self.height) };
        self.resize_one_axis(between, filter)?.resize_one_axis((width, height), filter)
    }

    fn resize_one_axis(&self, (width, height): (usize, usize), filter: Filter) -> Result<Self, Error> {
        if (width, height) == self.size() {
            return Ok(self.clone());
        }
        area(width, height)?;
        let (axis, length) = if width == self.width { (Axis::Height, height) } else { (Axis::Width, width) };
        Self::new(width, height, resample::along(self, axis, length, filter).into_flattened().into())
    }

    /// A canvas of `fill` with this image's corner at `(left, top)`. What falls outside is cut off.
    pub fn place(&self, width: usize, height: usize, left: i32, top: i32, fill: [u8; 3]) -> Result<Self, Error> {
        if (width, height, left, top) == (self.width, self.height, 0, 0) {
            return Ok(self.clone());
        }
        let mut canvas = vec![[fill[0], fill[1], fill[2], 0]; area(width, height)?];
        let cut_and_margin = |at: i32| (at.min(0).unsigned_abs() as usize, at.max(0) as usize);
        let ((cut_left, margin_left), (cut_top, margin_top)) = (cut_and_margin(left), cut_and_margin(top));
        for (target, y) in canvas.chunks_exact_mut(width).skip(margin_top).zip(cut_top..self.height) {
            if let (Some(target), Some(source)) = (target.get_mut(margin_left..), self.row(y).get(cut_left..)) {
                let shared = target.len().min(source.len());
                target[..shared].copy_from_slice(&source[..shared]);
            }
        }
        Self::new(width, height, canvas.into_flattened().into())
    }
}

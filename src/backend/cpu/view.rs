//! Lets parallel tasks write to disjoint rectangles of one buffer, which slices cannot express.

use std::{marker::PhantomData, ops::Range, ptr, slice};

use super::pool::Pool;
use crate::backend::host::Rows;

/// The columns of a row that are worth a task of their own.
const PIECE_COLUMNS: usize = 256;
/// With fewer values than this, starting a parallel region would take longer than the work.
const SHARED_VALUES: usize = 2048;

/// Exclusive access to a rectangle of a row-major buffer.
pub struct MatrixView<'a, T = f32> {
    start: *mut T,
    rows: usize,
    width: usize,
    stride: usize,
    borrow: PhantomData<&'a mut T>,
}

// SAFETY: a shared view gives access only through `part`, whose callers keep parts apart.
unsafe impl<T: Send> Sync for MatrixView<'_, T> {}

impl<'a, T> MatrixView<'a, T> {
    pub fn new(values: &'a mut [T], width: usize) -> Self {
        let rows = values.len() / width;
        Self { start: values.as_mut_ptr(), rows, width, stride: width, borrow: PhantomData }
    }

    /// A view of `values` as a single row.
    pub fn flat(values: &'a mut [T]) -> Self {
        let width = values.len().max(1);
        Self::new(values, width)
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn rows_mut(&mut self, rows: Range<usize>) -> MatrixView<'_, T> {
        // SAFETY: the part borrows the whole view exclusively.
        unsafe { self.part(rows, 0..self.width) }
    }

    #[inline]
    pub fn row_mut(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.rows);
        // SAFETY: the row lies inside the view, which we borrow exclusively.
        unsafe { slice::from_raw_parts_mut(self.start.add(row * self.stride), self.width) }
    }

    pub fn into_first_row(mut self) -> &'a mut [T] {
        // SAFETY: the view is given up, so the row inherits its exclusive access.
        unsafe { &mut *ptr::from_mut(self.row_mut(0)) }
    }

    /// # Safety
    /// Parts that are alive at the same time must not overlap.
    pub unsafe fn part(&self, rows: Range<usize>, columns: Range<usize>) -> MatrixView<'_, T> {
        assert!(rows.end <= self.rows && columns.end <= self.width);
        let start = self.start.wrapping_add(rows.start * self.stride + columns.start);
        MatrixView { start, rows: rows.len(), width: columns.len(), ..*self }
    }
}

impl<'a> From<&'a mut Rows> for MatrixView<'a> {
    fn from(rows: &'a mut Rows) -> Self {
        let width = rows.width();
        Self::new(rows.values_mut(), width)
    }
}

impl Pool {
    /// Runs a task for each row. It gets the row's number, and that row of each view.
    pub fn each_row<T: Send, const N: usize>(
        &mut self,
        views: [MatrixView<T>; N],
        run: impl Fn(usize, [&mut [T]; N]) + Sync,
    ) {
        self.run(views[0].rows, |row| {
            // SAFETY: each task takes its own row.
            let mut parts = views.each_ref().map(|w| unsafe { w.part(row..row + 1, 0..w.width) });
            run(row, parts.each_mut().map(|part| part.row_mut(0)));
        });
    }

    /// Shares out an elementwise op, so that even one token keeps several threads busy. Each token has
    /// `height` rows of `view`. `run` gets a token's number, some columns, and that part of its rows.
    pub fn each_piece(
        &mut self,
        view: MatrixView,
        height: usize,
        run: impl Fn(usize, Range<usize>, MatrixView) + Sync,
    ) {
        let piece = if view.rows * view.width < SHARED_VALUES { view.width } else { PIECE_COLUMNS };
        let pieces = view.width.div_ceil(piece);
        self.run_guided(view.rows / height * pieces, pieces, |tasks| {
            for token in tasks.start / pieces..tasks.end.div_ceil(pieces) {
                let column =
                    |task: usize| view.width.min(task.saturating_sub(token * pieces) * piece);
                let columns = column(tasks.start)..column(tasks.end);
                // SAFETY: each task has its own piece of one token's rows.
                let part =
                    unsafe { view.part(token * height..(token + 1) * height, columns.clone()) };
                run(token, columns, part);
            }
        });
    }
}

//! Finds a matrix's largest outputs while reading little of it.

use super::{Machine, Packed, window::Window};
use crate::backend::host::Rows;

/// How many of the panels that a sketch ranks highest are worked out.
const EXACT_PANELS: usize = 64;

impl Machine {
    /// As `Backend::project_peaks`.
    pub fn project_peaks(&mut self, x: &Rows, matrix: &Packed, sketch: &Packed, out: &mut Rows) {
        self.project(x, [sketch], [out]);
        let _lap = self.stopwatch.lap("peaks");
        let (multiplier, lanes) = (self.kernels.multiplier(matrix.packing), matrix.lanes);
        self.pool.each_row([out.into()], |row, [out]| {
            let peak = |outputs: &[f32]| outputs.iter().copied().fold(f32::MIN, f32::max);
            let mut panels = Vec::from_iter(out.chunks(lanes).map(peak).zip(0..));
            if panels.len() > EXACT_PANELS {
                panels.select_nth_unstable_by(EXACT_PANELS, |a, b| b.0.total_cmp(&a.0));
            }
            let mut tile = vec![0; multiplier.row_words(matrix.inputs)];
            multiplier.prepare(&[x.row(row)], &mut tile);
            out.fill(f32::NEG_INFINITY);
            for &(_, panel) in panels.iter().take(EXACT_PANELS) {
                let outputs = panel * lanes..out.len().min((panel + 1) * lanes);
                let weights = matrix.panels(0, outputs.clone());
                multiplier.multiply(weights, &tile, Window::flat(&mut out[outputs]));
            }
        });
    }
}

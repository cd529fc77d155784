//! Finds the largest outputs of a matrix while reading little of it. An MTP draft needs only the
//! best token, and reading the whole LM head would be most of its cost.
//!
//! The *sketch*, a 2-bit copy of the matrix, estimates all outputs. The panels with the highest
//! estimates are then computed from the real matrix.
//!
//! A trained model's hidden states have a few outlier columns, so large that the sketch's error in
//! them would drown the ranking. Those columns are found from the inputs seen so far, and their
//! weights are kept exactly. On SmolLM2, that raises the share of best tokens found from about 70%
//! to over 99%.

use super::{kernels::Packed, machine::Machine, view::MatrixView};
use crate::backend::{host::Rows, scalar::add_scaled};

/// How many panels are computed from the real matrix.
const EXACT_PANELS: usize = 64;
const MAX_OUTLIERS: usize = 48;
/// A column is an outlier if its sum of squares is more than this many times the median column's.
const OUTLIER_ENERGY: f32 = 4.0;
/// Outlier columns are chosen again when the count of input rows reaches a power of this: 16, 256,
/// 4096 and so on. Each choice reads the whole matrix, so the intervals must grow.
const LEARNING_INTERVAL: usize = 16;

pub struct Sketch {
    codes: Packed,
    /// `[inputs]`: each column's sum of squares, over the rows seen.
    energies: Vec<f32>,
    rows_seen: usize,
    /// The outlier columns.
    outliers: Vec<usize>,
    /// `[outliers, outputs]`
    outlier_weights: Rows,
    /// `[rows, inputs]`: the input, with its outlier columns zeroed.
    rest: Rows,
}

impl Sketch {
    pub fn new(codes: Packed) -> Self {
        let (energies, [outlier_weights, rest]) = (vec![0.0; codes.inputs], Default::default());
        Self { codes, energies, rows_seen: 0, outliers: Vec::new(), outlier_weights, rest }
    }

    fn observe(&mut self, machine: &mut Machine, x: &Rows, matrix: &Packed) {
        let age = |rows: usize| rows.max(1).ilog(LEARNING_INTERVAL);
        let age_before = age(self.rows_seen);
        for row in (0..x.rows()).map(|row| x.row(row)).filter(|row| row[0].is_finite()) {
            self.energies.iter_mut().zip(row).for_each(|(energy, x)| *energy += x * x);
            self.rows_seen += 1;
        }
        if age(self.rows_seen) > age_before {
            self.learn(machine, matrix);
        }
    }

    /// Chooses the outliers. Multiplying by unit vectors then gets their weights out of the
    /// repacked matrix.
    fn learn(&mut self, machine: &mut Machine, matrix: &Packed) {
        let energy = |column: &usize| self.energies[*column];
        let mut columns = Vec::from_iter(0..matrix.inputs);
        columns.sort_by(|a, b| energy(b).total_cmp(&energy(a)));
        let least = OUTLIER_ENERGY * energy(&columns[matrix.inputs / 2]);
        self.outliers =
            columns.into_iter().take(MAX_OUTLIERS).filter(|c| energy(c) > least).collect();
        let unit = |&column: &usize| (0..matrix.inputs).map(move |i| f32::from(i == column));
        let units = Rows::new(self.outliers.iter().flat_map(unit).collect(), matrix.inputs);
        machine.project(&units, &[], [matrix], [&mut self.outlier_weights]);
    }
}

impl Machine {
    /// See `Backend::project_for_argmax`.
    pub fn project_for_argmax(
        &mut self,
        x: &Rows,
        matrix: &Packed,
        sketch: &mut Sketch,
        out: &mut Rows,
    ) {
        sketch.observe(self, x, matrix);
        let Sketch { codes, outliers, outlier_weights, rest, .. } = sketch;
        rest.reshape(x.rows(), x.width());
        rest.values_mut().copy_from_slice(x.values());
        for row in 0..x.rows() {
            outliers.iter().for_each(|&column| rest.row_mut(row)[column] = 0.0);
        }
        self.project(rest, &[], [codes], [out]);

        let _lap = self.profiler.lap("peaks");
        let gemm = self.kernels.gemm(matrix.packing);
        self.pool.each_row([out.into()], |row, [out]| {
            for (i, &column) in outliers.iter().enumerate() {
                add_scaled(out, x.row(row)[column], outlier_weights.row(i));
            }
            let mut prepared = vec![0; gemm.row_words(matrix.inputs)];
            gemm.prepare(&[x.row(row)], &[], &mut prepared);
            let panels = best_panels(out, matrix.lanes);
            out.fill(f32::NEG_INFINITY);
            for first in panels {
                let outputs = first..out.len().min(first + matrix.lanes);
                let weights = matrix.panels(0, outputs.clone());
                gemm.multiply(weights, &prepared, MatrixView::flat(&mut out[outputs]));
            }
        });
    }
}

/// The first output of each of the `EXACT_PANELS` panels with the highest maxima.
fn best_panels(outputs: &[f32], lanes: usize) -> Vec<usize> {
    let peak =
        |panel: &[f32]| panel.iter().fold(f32::MIN, |peak, &x| if x > peak { x } else { peak });
    let mut panels = Vec::from_iter(outputs.chunks(lanes).map(peak).zip((0..).step_by(lanes)));
    if panels.len() > EXACT_PANELS {
        panels.select_nth_unstable_by(EXACT_PANELS, |a, b| b.0.total_cmp(&a.0));
    }
    panels.into_iter().take(EXACT_PANELS).map(|(_, first)| first).collect()
}

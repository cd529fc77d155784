//! Finds a matrix's largest outputs while reading little of it.
//!
//! A two-bit sketch ranks the outputs, and the best are then worked out. But a trained model's
//! hidden states have a few huge columns, whose rounding would drown the ranking. Those are learned
//! from the rows that pass by, and kept exactly. On SmolLM2, that raises the share of best tokens
//! found from about 70% to over 99%.

use super::{Machine, Packed, window::Window};
use crate::backend::{host::Rows, rowwise::add_scaled};

/// How many of the panels that rank highest are worked out.
const EXACT_PANELS: usize = 64;
const MOST_OUTLIERS: usize = 48;
/// Times the median column's sum of squares.
const OUTLIER_ENERGY: f32 = 4.0;
/// Learning takes a pass over the whole matrix, so it is done ever more rarely.
const LEARNING_INTERVAL: usize = 16;

pub struct Sketch {
    codes: Packed,
    /// For each column, the sum of its squares so far.
    energies: Vec<f32>,
    rows_seen: usize,
    outliers: Vec<usize>,
    /// `[outliers, outputs]`
    outlier_weights: Rows,
    /// The input, with zeroes for its outliers.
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

    fn learn(&mut self, machine: &mut Machine, matrix: &Packed) {
        let energy = |column: &usize| self.energies[*column];
        let mut columns = Vec::from_iter(0..matrix.inputs);
        columns.sort_by(|a, b| energy(b).total_cmp(&energy(a)));
        let least = OUTLIER_ENERGY * energy(&columns[matrix.inputs / 2]);
        self.outliers =
            columns.into_iter().take(MOST_OUTLIERS).filter(|c| energy(c) > least).collect();
        let unit = |&column: &usize| (0..matrix.inputs).map(move |i| f32::from(i == column));
        let units = Rows::new(self.outliers.iter().flat_map(unit).collect(), matrix.inputs);
        machine.project(&units, [matrix], [&mut self.outlier_weights]);
    }
}

impl Machine {
    /// As `Backend::project_peaks`.
    pub fn project_peaks(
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
        self.project(rest, [codes], [out]);

        let _lap = self.stopwatch.lap("peaks");
        let multiplier = self.kernels.multiplier(matrix.packing);
        self.pool.each_row([out.into()], |row, [out]| {
            for (i, &column) in outliers.iter().enumerate() {
                add_scaled(out, x.row(row)[column], outlier_weights.row(i));
            }
            let mut prepared = vec![0; multiplier.row_words(matrix.inputs)];
            multiplier.prepare(&[x.row(row)], &mut prepared);
            let panels = best_panels(out, matrix.lanes);
            out.fill(f32::NEG_INFINITY);
            for first in panels {
                let outputs = first..out.len().min(first + matrix.lanes);
                let weights = matrix.panels(0, outputs.clone());
                multiplier.multiply(weights, &prepared, Window::flat(&mut out[outputs]));
            }
        });
    }
}

/// Each one's first output.
fn best_panels(outputs: &[f32], lanes: usize) -> Vec<usize> {
    let peak =
        |panel: &[f32]| panel.iter().fold(f32::MIN, |peak, &x| if x > peak { x } else { peak });
    let mut panels = Vec::from_iter(outputs.chunks(lanes).map(peak).zip((0..).step_by(lanes)));
    if panels.len() > EXACT_PANELS {
        panels.select_nth_unstable_by(EXACT_PANELS, |a, b| b.0.total_cmp(&a.0));
    }
    panels.into_iter().take(EXACT_PANELS).map(|(_, first)| first).collect()
}

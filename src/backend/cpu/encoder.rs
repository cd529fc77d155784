//! Cuts an encoder's ops into tasks.

use std::ops::Range;

use super::{kernels::encoder::Head, machine::Machine, view::MatrixView};
use crate::backend::host::Rows;

impl Machine {
    /// A task for each head of each span.
    pub fn attend_both_ways(
        &mut self,
        parts: [(&Rows, &Vec<f32>); 3],
        heads: usize,
        spans: &[Range<usize>],
        out: &mut Rows,
    ) {
        let (Self { pool, kernels, profiler, .. }, queries) = (self, parts[0].0);
        assert!(spans.is_sorted_by(|a, b| a.end <= b.start));
        out.reshape(queries.rows(), queries.width());
        let (_lap, width, out) =
            (profiler.lap("attention"), queries.width() / heads, MatrixView::from(out));
        pool.run(spans.len() * heads, |task| {
            let (rows, first) = (spans[task / heads].clone(), task % heads * width);
            let columns = first..first + width;
            let [queries, keys, values] = parts.map(|(x, bias)| {
                let mut part = Vec::with_capacity(rows.len() * width);
                for row in rows.clone() {
                    let pairs = x.row(row)[columns.clone()].iter().zip(&bias[columns.clone()]);
                    part.extend(pairs.map(|(x, bias)| x + bias));
                }
                part
            });
            // SAFETY: the spans lie apart, as do the heads' columns.
            let out = unsafe { out.part(rows, columns) };
            kernels.attend_both_ways(&Head { queries, keys, values, width }, out);
        });
    }
}

//! Products with matrices that may have a LoRA adapter, whose two factors get launches of their own.

use std::{array::from_fn, mem};

use super::{buffer::Buffer, matmul::Product, matrix::Matrix, state::Cuda};
use crate::backend::{Glu, LowRank};

impl Cuda {
    pub(super) fn launch_products<const N: usize>(
        &mut self,
        x: &Buffer,
        matrices: [&Matrix; N],
        mut outs: [&mut Buffer; N],
    ) {
        for (out, matrix) in outs.iter_mut().zip(matrices) {
            out.reshape(x.rows, matrix.outputs);
        }
        self.matmul
            .run(&from_fn::<_, N, _>(|i| Product::new(matrices[i], x.view(), outs[i].view())));
        for (out, matrix) in outs.into_iter().zip(matrices) {
            let Some(LowRank { down, up, factor }) = matrix.adapter.as_deref() else { continue };
            let [reduced, change] = &mut self.adapter_products;
            reduced.reshape(x.rows, down.outputs);
            change.reshape(x.rows, up.outputs);
            self.matmul.run(&[Product::new(down, x.view(), reduced.view())]);
            self.matmul.run(&[Product::new(up, reduced.view(), change.view())]);
            self.launch_combine(out, &self.adapter_products[1], Some(*factor));
        }
    }

    /// The fused kernels leave no place for an adapter's change between the products.
    pub(super) fn launch_adapted_glu(&mut self, x: &Buffer, glu: &Glu<Matrix>, out: &mut Buffer) {
        let empty = [(); 2].map(|()| Buffer::empty(&self.device));
        let [mut gate, mut up] = mem::replace(&mut self.adapted_halves, empty);
        self.launch_products(x, [&glu.gate, &glu.up], [&mut gate, &mut up]);
        self.launch_combine(&gate, &up, None);
        self.launch_products(&gate, [&glu.down], [out]);
        self.adapted_halves = [gate, up];
    }
}

//! The Hadamard rotation of GQA's Q8_0 cache.
//!
//! A trained model's keys and values have a few very large columns, which set their block's scale and
//! leave few levels for the rest. The rotation spreads those columns over the block. Queries get the
//! same rotation, so their scores do not change, and rotating the output again undoes it there.

use super::pool::Pool;
use crate::{backend::host::Rows, quant::Format};

const BLOCK: usize = Format::Q8_0.block_len();

/// Rotates each block of each row. The rotation is its own inverse.
pub fn rotate_blocks(pool: &mut Pool, x: &mut Rows) {
    pool.each_row([x.into()], |_, [row]| row.as_chunks_mut().0.iter_mut().for_each(rotate));
}

fn rotate(block: &mut [f32; BLOCK]) {
    for _ in 0..BLOCK.ilog2() {
        let (low, high) = block.split_at(BLOCK / 2);
        *block = std::array::from_fn(|i| {
            if i % 2 == 0 { low[i / 2] + high[i / 2] } else { low[i / 2] - high[i / 2] }
        });
    }
    block.iter_mut().for_each(|x| *x *= (BLOCK as f32).sqrt().recip());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{fixtures::assert_close, quant::testing::random_values};

    #[test]
    fn the_rotation_spreads_one_column_evenly_and_undoes_itself() {
        let mut spike = std::array::from_fn(|i| f32::from(i == 5));
        rotate(&mut spike);
        assert_close(&spike.map(|x| x * x), &[1.0 / 32.0; BLOCK], 1e-7, "spread");

        let values = random_values(&mut fastrand::Rng::with_seed(1), BLOCK);
        let mut twice = values.as_chunks().0[0];
        (0..2).for_each(|_| rotate(&mut twice));
        assert_close(&twice, &values, 1e-5, "twice");
    }
}

//! A tile of int8 activations, with a second block wherever a row has an outlier.
//!
//! A block's rounding error grows with its largest value, and a trained model has a few values that
//! are tens of times larger than the rest. So a few blocks of a row cause most of its error. For
//! those, what the rounding lost is rounded and multiplied too, which makes them nearly exact.
//! Which blocks they are follows from the row alone, so a result never depends on the batch.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use super::{
    activations::{Q8Block, Rounding},
    gemm::MAX_TILE_ROWS,
};

/// A block gets a remainder if its scale is above this many times its row's mean scale. On SmolLM2,
/// that is one block in twelve, and it nearly halves the error of the logits.
const OUTLIER_RATIO: f32 = 1.75;
/// A bulk row affects the answer only through its keys and values. The few blocks that matter there
/// stand out much further, so a long prompt needs remainders for only one block in a hundred.
const BULK_OUTLIER_RATIO: f32 = 5.0;

/// What the rounding of one block lost.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Remainder {
    pub block: Q8Block,
    /// Which 32 columns the block has.
    pub group: u32,
    pub row: u32,
}

const REMAINDER_WORDS: usize = size_of::<Remainder>() / size_of::<u32>();

/// In memory, a tile is `[blocks | the number of remainders | remainders | unused room]`.
#[derive(Clone, Copy)]
pub struct Q8Tile<'a> {
    /// `[groups, rows]`
    pub blocks: &'a [Q8Block],
    /// In the order of their groups.
    pub remainders: &'a [Remainder],
}

impl<'a> Q8Tile<'a> {
    /// The room for one row, in u32s. Fewer than `1 / OUTLIER_RATIO` of any values can be above that
    /// multiple of their mean, so there is room for every remainder.
    pub fn row_words(columns: usize) -> usize {
        let remainders = ((columns / Q8Block::LEN) as f32 / OUTLIER_RATIO) as usize + 1;
        Self::block_words(columns) + 1 + remainders * REMAINDER_WORDS
    }

    fn block_words(values: usize) -> usize {
        values / Q8Block::LEN * size_of::<Q8Block>() / size_of::<u32>()
    }

    /// The tile that `write` left in `words`.
    pub fn read(words: &'a [u32], rows: usize, columns: usize) -> Self {
        let (blocks, rest) = words.split_at(Self::block_words(rows * columns));
        let remainders = &rest[1..][..rest[0] as usize * REMAINDER_WORDS];
        Self { blocks: bytemuck::cast_slice(blocks), remainders: bytemuck::cast_slice(remainders) }
    }

    /// Quantises `rows`, with each 16 columns in `order`. `is_bulk` is as in `Gemm::prepare`.
    #[inline(always)]
    pub fn write(
        words: &mut [u32],
        rows: &[&[f32]],
        is_bulk: &[bool],
        order: [usize; 16],
        rounding: Rounding,
    ) {
        let (blocks, rest) = words.split_at_mut(Self::block_words(rows.len() * rows[0].len()));
        let blocks: &mut [Q8Block] = bytemuck::cast_slice_mut(blocks);
        let mut scale_sums = [0.0; MAX_TILE_ROWS];
        for (group, blocks) in blocks.chunks_exact_mut(rows.len()).enumerate() {
            for ((block, row), sum) in blocks.iter_mut().zip(rows).zip(&mut scale_sums) {
                *block = Q8Block::of(&ordered(row, group, order), rounding);
                *sum += block.scale;
            }
        }

        let groups = (blocks.len() / rows.len()) as f32;
        let limits: [f32; MAX_TILE_ROWS] = from_fn(|row| {
            let ratio =
                if is_bulk.get(row) == Some(&true) { BULK_OUTLIER_RATIO } else { OUTLIER_RATIO };
            scale_sums[row] * (ratio / groups)
        });
        let (mut room, mut count) = (rest[1..].as_chunks_mut::<REMAINDER_WORDS>().0.iter_mut(), 0);
        for (group, blocks) in blocks.chunks_exact(rows.len()).enumerate() {
            for (row, (block, limit)) in blocks.iter().zip(&limits).enumerate() {
                if block.scale > *limit
                    && let Some(place) = room.next()
                {
                    let block =
                        Q8Block::of(&block.loss(ordered(rows[row], group, order)), rounding);
                    *place =
                        bytemuck::cast(Remainder { block, group: group as u32, row: row as u32 });
                    count += 1;
                }
            }
        }
        rest[0] = count;
    }
}

#[inline(always)]
fn ordered(row: &[f32], group: usize, order: [usize; 16]) -> [f32; Q8Block::LEN] {
    let x: &[f32; Q8Block::LEN] = &row.as_chunks().0[group];
    let mut ordered = *x;
    for (i, ordered) in ordered.iter_mut().enumerate() {
        *ordered = x[i / 16 * 16 + order[i % 16]];
    }
    ordered
}

//! An output as blocks that open, grow and close one at a time, as Responses and Messages send it.

use crate::text::{Output, Segment};

#[derive(Clone, PartialEq)]
pub enum BlockKind {
    Reasoning,
    Content,
    /// A call of the named tool. The block's text is the arguments.
    Call(String),
}

pub struct Block {
    pub kind: BlockKind,
    pub text: String,
    /// False while the block is open, and also afterwards if it was cut off.
    pub is_whole: bool,
    /// A random number, from which a protocol makes the ids of the block.
    pub serial: u128,
}

#[derive(Clone, Copy)]
pub enum BlockChange<'a> {
    Opened,
    Grew(&'a str),
    Closed,
}

#[derive(Default)]
pub struct OutputBlocks {
    pub all: Vec<Block>,
    is_open: bool,
}

impl OutputBlocks {
    /// `report` gets each change with the block's index, and the block as it then is.
    pub fn extend(&mut self, output: &Output, report: &mut impl FnMut(BlockChange, usize, &Block)) {
        for segment in output.segments() {
            match segment {
                Segment::Reasoning(text) => self.grow(Some(BlockKind::Reasoning), text, report),
                Segment::Content(text) => self.grow(Some(BlockKind::Content), text, report),
                Segment::Call { name, .. } => self.open(BlockKind::Call(name.clone()), report),
                Segment::Arguments { json, .. } => self.grow(None, json, report),
                Segment::CallEnd => self.close(true, report),
            }
        }
    }

    /// Closes the last block. Text is whole unless the output `was_cut`; a call that is still open
    /// is not.
    pub fn finish(&mut self, was_cut: bool, report: &mut impl FnMut(BlockChange, usize, &Block)) {
        let is_call = self.all.last().is_some_and(|last| matches!(last.kind, BlockKind::Call(_)));
        self.close(!is_call && !was_cut, report);
    }

    pub fn open(&mut self, kind: BlockKind, report: &mut impl FnMut(BlockChange, usize, &Block)) {
        self.finish(false, report);
        let block =
            Block { kind, text: String::new(), is_whole: false, serial: fastrand::u128(..) };
        report(BlockChange::Opened, self.all.len(), &block);
        self.all.push(block);
        self.is_open = true;
    }

    /// Appends text to a block of this `kind`. If `kind` is `None`, the text is more of the open
    /// tool call's arguments.
    fn grow(
        &mut self,
        kind: Option<BlockKind>,
        text: &str,
        report: &mut impl FnMut(BlockChange, usize, &Block),
    ) {
        let open = self.all.last().filter(|_| self.is_open).map(|block| &block.kind);
        if let Some(kind) = kind.filter(|kind| Some(kind) != open) {
            self.open(kind, report);
        }
        if let [earlier @ .., block] = &mut self.all[..] {
            block.text += text;
            report(BlockChange::Grew(text), earlier.len(), block);
        }
    }

    fn close(&mut self, is_whole: bool, report: &mut impl FnMut(BlockChange, usize, &Block)) {
        if let ([earlier @ .., block], true) = (&mut self.all[..], self.is_open) {
            (block.is_whole, self.is_open) = (is_whole, false);
            report(BlockChange::Closed, earlier.len(), block);
        }
    }
}

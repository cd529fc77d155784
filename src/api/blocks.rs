//! An output as blocks that open, grow and close one at a time, as Responses and Messages send it.

use crate::text::{Output, Segment};

#[derive(Clone, PartialEq)]
pub enum Kind {
    Reasoning,
    Content,
    /// Of the tool so named. Its text is its arguments.
    Call(String),
}

pub struct Block {
    pub kind: Kind,
    pub text: String,
    /// False until it has been closed, and for good if it was cut off.
    pub is_whole: bool,
    /// Random, for the ids of the block.
    pub serial: u128,
}

#[derive(Clone, Copy)]
pub enum Change<'a> {
    Opened,
    Grew(&'a str),
    Closed,
}

#[derive(Default)]
pub struct Blocks {
    pub all: Vec<Block>,
    is_open: bool,
}

impl Blocks {
    /// `report` gets each change with the block's index, and the block as it then is.
    pub fn extend(&mut self, output: &Output, report: &mut impl FnMut(Change, usize, &Block)) {
        for segment in output.segments() {
            match segment {
                Segment::Reasoning(text) => self.grow(Some(Kind::Reasoning), text, report),
                Segment::Content(text) => self.grow(Some(Kind::Content), text, report),
                Segment::Call { name, .. } => self.open(Kind::Call(name.clone()), report),
                Segment::Arguments { json, .. } => self.grow(None, json, report),
                Segment::CallEnd => self.close(true, report),
            }
        }
    }

    /// Closes the last block. Text is whole unless the output `was_cut`.
    pub fn finish(&mut self, was_cut: bool, report: &mut impl FnMut(Change, usize, &Block)) {
        let is_call = self.all.last().is_some_and(|last| matches!(last.kind, Kind::Call(_)));
        self.close(!is_call && !was_cut, report);
    }

    pub fn open(&mut self, kind: Kind, report: &mut impl FnMut(Change, usize, &Block)) {
        self.finish(false, report);
        let block =
            Block { kind, text: String::new(), is_whole: false, serial: fastrand::u128(..) };
        report(Change::Opened, self.all.len(), &block);
        self.all.push(block);
        self.is_open = true;
    }

    /// Without a `kind`, it is the open call that grows.
    fn grow(
        &mut self,
        kind: Option<Kind>,
        text: &str,
        report: &mut impl FnMut(Change, usize, &Block),
    ) {
        let open = self.all.last().filter(|_| self.is_open).map(|block| &block.kind);
        if let Some(kind) = kind.filter(|kind| Some(kind) != open) {
            self.open(kind, report);
        }
        if let [earlier @ .., block] = &mut self.all[..] {
            block.text += text;
            report(Change::Grew(text), earlier.len(), block);
        }
    }

    fn close(&mut self, is_whole: bool, report: &mut impl FnMut(Change, usize, &Block)) {
        if let ([earlier @ .., block], true) = (&mut self.all[..], self.is_open) {
            (block.is_whole, self.is_open) = (is_whole, false);
            report(Change::Closed, earlier.len(), block);
        }
    }
}

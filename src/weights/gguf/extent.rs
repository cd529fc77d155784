//! How far a GGUF's header reaches. The format does not say, so a download has to walk it.

const STRING: u64 = 8;
const ARRAY: u64 = 9;

/// Whether the header goes on past `start`, the first bytes of a file. A malformed header counts as
/// complete, so that `container.rs` gets to report the error.
pub fn ends_inside_header(start: &[u8]) -> bool {
    matches!(Walk(start).header(), Err(Stop::OutOfBytes))
}

enum Stop {
    OutOfBytes,
    Malformed,
}

struct Walk<'a>(&'a [u8]);

impl<'a> Walk<'a> {
    fn header(&mut self) -> Result<(), Stop> {
        if self.take(4)? != b"GGUF" || !matches!(self.number(4)?, 2 | 3) {
            return Err(Stop::Malformed);
        }
        let (tensors, keys) = (self.number(8)?, self.number(8)?);
        for _ in 0..keys {
            self.values(STRING, 1)?;
            match self.number(4)? {
                ARRAY => {
                    let (kind, count) = (self.number(4)?, self.number(8)?);
                    self.values(kind, count)?;
                }
                kind => self.values(kind, 1)?,
            }
        }
        for _ in 0..tensors {
            self.values(STRING, 1)?;
            // The shape is followed by a type of 4 bytes and an offset of 8.
            let dimensions = self.number(4)?;
            self.take(8 * dimensions + 12)?;
        }
        Ok(())
    }

    fn values(&mut self, kind: u64, count: u64) -> Result<(), Stop> {
        let width = match kind {
            0 | 1 | 7 => 1,
            2 | 3 => 2,
            4..=6 => 4,
            10..=12 => 8,
            STRING => {
                return (0..count)
                    .try_for_each(|_| self.number(8).and_then(|n| self.take(n)).map(drop));
            }
            _ => return Err(Stop::Malformed),
        };
        self.take(count.saturating_mul(width)).map(drop)
    }

    fn number(&mut self, bytes: u64) -> Result<u64, Stop> {
        Ok(self.take(bytes)?.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte)))
    }

    fn take(&mut self, bytes: u64) -> Result<&'a [u8], Stop> {
        let bytes = usize::try_from(bytes).map_err(|_| Stop::Malformed)?;
        self.0.split_off(..bytes).ok_or(Stop::OutOfBytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_header_ends_with_the_last_tensors_entry() {
        let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
        let (u32, u64) = (|n: u32| n.to_le_bytes().to_vec(), |n: u64| n.to_le_bytes().to_vec());
        let header = [
            vec![b"GGUF".to_vec(), u32(3), u64(1), u64(2)],
            vec![text("count"), u32(4), u32(7)],
            vec![text("tokens"), u32(9), u32(8), u64(2), text("a"), text("bc")],
            vec![text("weight"), u32(2), u64(4), u64(4), u32(0), u64(0)],
        ];
        let header = header.concat().concat();
        assert!((0..header.len()).all(|end| ends_inside_header(&header[..end])));
        assert!(!ends_inside_header(&header) && !ends_inside_header(b"<html>"));
    }
}

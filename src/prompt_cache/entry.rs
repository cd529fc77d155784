//! The format of an entry's file: a header, then the payload.
//!
//! The header has 8 bytes of magic, the format's version, the entry's id and the payload's CRC-32.
//! Numbers have 4 bytes and are little-endian. Files are not synced, so after a power cut only the
//! checksum tells a whole file from one with holes.

use std::{
    fs::File,
    io::{self, Read, Write},
};

use super::digest::Digest;

const MAGIC: &[u8; 8] = b"XINGKVC\n";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 48;

pub fn file_bytes(payload_bytes: usize) -> u64 {
    payload_bytes.saturating_add(HEADER_BYTES) as u64
}

pub fn write(file: &mut impl Write, id: Digest, payload: &[u8]) -> io::Result<()> {
    file.write_all(&header(id, payload))?;
    file.write_all(payload)
}

/// `None` if the file is anything but the whole entry `id`, with a payload of this length.
pub fn read(mut file: File, id: Digest, payload_bytes: usize) -> io::Result<Option<Vec<u8>>> {
    if file.metadata()?.len() != file_bytes(payload_bytes) {
        return Ok(None);
    }
    let (mut stored_header, mut payload) = ([0; HEADER_BYTES], vec![0; payload_bytes]);
    file.read_exact(&mut stored_header)?;
    file.read_exact(&mut payload)?;
    Ok((header(id, &payload) == stored_header).then_some(payload))
}

fn header(id: Digest, payload: &[u8]) -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes(), &id.0, &crc32fast::hash(payload).to_le_bytes()].concat()
}

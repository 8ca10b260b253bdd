//! What a rank and its parent say to each other.

use std::io::{self, Read, Write};

/// A kind byte, a length, and the bytes.
pub enum Message {
    /// From the parent, once: the JSON of an [`Order`](super::Order).
    Order(Vec<u8>),
    /// A rank's share of an all-gather, or from the parent all of it.
    Gather(Vec<u8>),
    /// The JSON of something that the rank has found.
    Report(Vec<u8>),
    /// Why the rank is about to exit.
    Failure(Vec<u8>),
}

impl Message {
    pub fn send(&self, mut to: impl Write) -> io::Result<()> {
        let (kind, bytes) = match self {
            Self::Order(bytes) => (0, bytes),
            Self::Gather(bytes) => (1, bytes),
            Self::Report(bytes) => (2, bytes),
            Self::Failure(bytes) => (3, bytes),
        };
        let length = u32::try_from(bytes.len()).map_err(io::Error::other)?;
        to.write_all(&[&[kind][..], &length.to_le_bytes(), bytes].concat())
    }

    pub fn receive(mut from: impl Read) -> io::Result<Self> {
        let mut header = [0; 5];
        from.read_exact(&mut header)?;
        let [kind, length @ ..] = header;
        let kinds = [Self::Order, Self::Gather, Self::Report, Self::Failure];
        let wrap = kinds.get(usize::from(kind));
        let wrap = wrap.ok_or(io::ErrorKind::InvalidData)?;
        let mut bytes = vec![0; u32::from_le_bytes(length) as usize];
        from.read_exact(&mut bytes)?;
        Ok(wrap(bytes))
    }
}

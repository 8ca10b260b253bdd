//! What a rank must know to reach a peer.

use std::{fmt, io};

/// 128 random bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Token(pub(crate) [u8; Self::LEN]);

impl Token {
    const LEN: usize = 16;

    /// Looks at every byte, so that the time taken says nothing about a guess.
    pub(crate) fn matches(&self, guess: &[u8]) -> bool {
        let pairs = self.0.iter().zip(guess);
        guess.len() == Self::LEN && pairs.fold(0, |differ, (a, b)| differ | (a ^ b)) == 0
    }
}

/// An [`Endpoint`](crate::Endpoint)'s name and secret. Give it to the ranks of the job only.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Ticket {
    /// Public, as all abstract socket names are.
    pub(crate) name: Token,
    /// The half of the secret that a caller shows.
    pub(crate) challenge: Token,
    /// The half that the owner replies with. A process that has taken over the name of a dead
    /// rank learns the challenge, but cannot reply.
    pub(crate) response: Token,
}

impl Ticket {
    /// The size of a ticket in bytes.
    pub const LEN: usize = 3 * Token::LEN;

    pub(crate) fn random() -> io::Result<Self> {
        let mut bytes = [0; Self::LEN];
        getrandom::fill(&mut bytes)?;
        Ok(Self::from_bytes(&bytes))
    }

    /// The form that travels through the all-gather.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let tokens = [self.name, self.challenge, self.response];
        std::array::from_fn(|i| tokens[i / Token::LEN].0[i % Token::LEN])
    }

    /// The inverse of [`Self::to_bytes`].
    pub fn from_bytes(bytes: &[u8; Self::LEN]) -> Self {
        let token = |nth: usize| Token(std::array::from_fn(|i| bytes[nth * Token::LEN + i]));
        Self {
            name: token(0),
            challenge: token(1),
            response: token(2),
        }
    }

    pub(crate) fn address(&self) -> String {
        format!("te-overlap/{:032x}", u128::from_be_bytes(self.name.0))
    }
}

impl fmt::Debug for Ticket {
    /// Leaves the secret out of logs.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ticket({})", self.address())
    }
}

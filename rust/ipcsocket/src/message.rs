//! The wire format. Each message is one packet: `TEO1`, a kind byte and a body of fixed size.

use crate::MAX_DESCRIPTORS;
use crate::ticket::Token;

const MAGIC: &[u8] = b"TEO1";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Message {
    /// The giver opens with its own name and the taker's knock.
    Hello { from: Token, knock: Token },
    /// The taker shows its answer, and has room for the descriptors.
    Ready { answer: Token },
    /// The only message that carries descriptors.
    Descriptors { count: u8 },
}

impl Message {
    pub(crate) const MAX_LEN: usize = MAGIC.len() + 1 + 2 * Token::LEN;

    pub(crate) fn encode(&self) -> Vec<u8> {
        match self {
            Self::Hello { from, knock } => [MAGIC, b"H", &from.0, &knock.0].concat(),
            Self::Ready { answer } => [MAGIC, b"R", &answer.0].concat(),
            Self::Descriptors { count } => [MAGIC, b"D", &[*count]].concat(),
        }
    }

    /// Reads a packet that came with `descriptors` descriptors.
    pub(crate) fn parse(packet: &[u8], descriptors: usize) -> Option<Self> {
        let token = |bytes: &[u8]| bytes.try_into().ok().map(Token);
        match (packet.strip_prefix(MAGIC)?, descriptors) {
            ([b'H', body @ ..], 0) => {
                let (from, knock) = body.split_at_checked(Token::LEN)?;
                Some(Self::Hello {
                    from: token(from)?,
                    knock: token(knock)?,
                })
            }
            ([b'R', body @ ..], 0) => token(body).map(|answer| Self::Ready { answer }),
            (&[b'D', count], ..=MAX_DESCRIPTORS) if usize::from(count) == descriptors => {
                Some(Self::Descriptors { count })
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn messages() -> impl Strategy<Value = Message> {
        let token = || any::<[u8; Token::LEN]>().prop_map(Token);
        prop_oneof![
            (token(), token()).prop_map(|(from, knock)| Message::Hello { from, knock }),
            token().prop_map(|answer| Message::Ready { answer }),
            (0..=4u8).prop_map(|count| Message::Descriptors { count }),
        ]
    }

    fn carried(message: Message) -> usize {
        match message {
            Message::Descriptors { count } => count.into(),
            _ => 0,
        }
    }

    #[test]
    fn more_descriptors_than_the_limit_are_refused() {
        let packet = Message::Descriptors { count: 5 }.encode();
        assert_eq!(Message::parse(&packet, 5), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 4096,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_message_parses_only_with_its_own_descriptors(message in messages(), came in 0..7usize) {
            let packet = message.encode();
            prop_assert!(packet.len() <= Message::MAX_LEN);
            let expected = (came == carried(message)).then_some(message);
            prop_assert_eq!(Message::parse(&packet, came), expected);
        }

        #[test]
        fn a_damaged_packet_is_refused_or_is_exactly_another_message(
            message in messages(),
            edits in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..3),
            length in prop::option::of(0..2 * Message::MAX_LEN),
            came in 0..7usize,
        ) {
            let mut packet = message.encode();
            for (at, byte) in edits {
                *at.get_mut(&mut packet) = byte;
            }
            packet.resize(length.unwrap_or(packet.len()), 0);
            if let Some(parsed) = Message::parse(&packet, came) {
                prop_assert_eq!(parsed.encode(), packet);
                prop_assert_eq!(carried(parsed), came);
            }
        }
    }
}

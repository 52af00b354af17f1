//! A length, a page or a slot that is out of range, and how a GPU reports one.

use crate::{Error, Integer, Operand};

/// An entry that is out of range.
///
/// The host refuses such a call. A GPU stays inside its tensors, gives the affected rows NaN, and notes one of the
/// call's faults in [`Operand::Status`], if the call has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    /// The operand that holds the entry; or a mask, a bias or a rotary table that is too short.
    pub operand: Operand,
    /// The sequence that the entry belongs to; for a slot or a position, the new token.
    pub sequence: usize,
    /// The entry's value, saturated; for a table that is too short, the length that it does not cover.
    pub value: i32,
}

/// A status's high half holds the sequence times this, plus a code for the operand.
const CODES: i32 = 64;
const _: () = assert!(Operand::ALL.len() < CODES as usize);

impl Fault {
    /// The low and the high half of the status that reports a fault. They have to be stored together.
    pub fn status<I: Integer>(operand: Operand, sequence: I, value: I) -> [I; 2] {
        let sequence = sequence.clamped(I::constant(0), I::constant(i32::MAX / CODES));
        [value, sequence * I::constant(CODES) + I::constant(operand as i32 + 1)]
    }

    /// `Ok` for a status of zero, and otherwise the error that it reports.
    pub fn check(status: i64) -> Result<(), Error> {
        let (value, high) = (status as i32, (status >> 32) as i32);
        match usize::try_from(high % CODES - 1).ok().and_then(|code| Operand::ALL.get(code)) {
            Some(&operand) => Err(Self { operand, sequence: (high / CODES) as usize, value }.into()),
            None if status == 0 => Ok(()),
            None => Err(Error::Invalid(format!("status is {status:#x}, which no kernel wrote; it must start as 0"))),
        }
    }
}

/// What an operand's entries have to satisfy.
pub(crate) fn rule(operand: Operand) -> &'static str {
    match operand {
        Operand::CuSeqlensQ => "boundaries never decrease, and stay within the tokens of q",
        Operand::CuSeqlensK => "boundaries never decrease, and stay within the tokens of k",
        Operand::PageIndptr => "boundaries never decrease, and stay within the entries of page_table",
        Operand::SequsedQ => "the sequence has to fit in its slots of q",
        Operand::PageTable => "each page in use has to be one of k's",
        Operand::Mask | Operand::Bias | Operand::Cos => "it must cover the longest sequence",
        Operand::Slots => "a slot has to be one of k's, or negative for padding",
        Operand::Positions => "a position has to be a row of cos and sin",
        Operand::SequsedK => {
            "the sequence has to fit in its slots of k, and include any tokens that are being appended"
        }
        _ => "the sequence has to fit in its slots of k",
    }
}

impl From<Fault> for Error {
    fn from(Fault { operand, sequence, value }: Fault) -> Self {
        let found = match operand {
            Operand::Slots | Operand::Positions => format!("holds {value} for token {sequence}, which is out of range"),
            Operand::Mask | Operand::Bias | Operand::Cos => {
                format!("is too short for the {value} tokens of sequence {sequence}")
            }
            _ => format!("holds {value} for sequence {sequence}, which is out of range"),
        };
        Self::Invalid(format!("{operand} {found}: {}", rule(operand)))
    }
}

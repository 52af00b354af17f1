//! The tensors of a call, by role.

use std::ops::Index;

macro_rules! operands {
    ($($(#[$doc:meta])+ $operand:ident = $name:literal,)+) => {
        /// The role of a tensor in a call.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Operand {
            $($(#[$doc])+ $operand,)+
        }

        impl Operand {
            /// Every role, in declaration order.
            pub const ALL: [Self; [$($name),+].len()] = [$(Self::$operand),+];

            /// The argument's name, as users spell it.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$operand => $name,)+
                }
            }
        }
    };
}

operands! {
    /// Queries.
    Q = "q",
    /// Keys.
    K = "k",
    /// Values.
    V = "v",
    /// The result.
    Out = "out",
    /// The natural logarithm of each row's softmax denominator.
    Lse = "lse",
    /// True where a query may attend to a key.
    Mask = "mask",
    /// Added to the scaled scores.
    Bias = "bias",
    /// The boundaries of packed query sequences.
    CuSeqlensQ = "cu_seqlens_q",
    /// The boundaries of packed key sequences.
    CuSeqlensK = "cu_seqlens_k",
    /// How many queries each sequence has.
    SequsedQ = "seqused_q",
    /// How many keys each sequence has, counted from its first.
    SequsedK = "seqused_k",
    /// How many slots come before each sequence's first key.
    KStart = "k_start",
    /// The one 64-bit integer that decides which weights dropout keeps.
    Seed = "seed",
    /// Each row's `(reference, log_sum)`, which forward saves for backward.
    ///
    /// A key's weight is `exp((s − reference)·c − log_sum)`. Where [`Problem::folds_scale`](crate::Problem::folds_scale)
    /// holds, `s` is `q·k` and `c` the scale; otherwise `s` is the final score and `c` is 1. The reference is any finite
    /// value that keeps this accurate. A row that sees no key has a `log_sum` of −∞. The LSE is their rounded sum,
    /// `reference·c + log_sum`, which loses the weights of large scores. Both count a sink, but a row that sees
    /// no key has the sink as its LSE.
    Stats = "stats",
    /// The gradient with respect to the result.
    DOut = "dout",
    /// The gradient with respect to the LSE.
    DLse = "dlse",
    /// The gradient with respect to the queries.
    DQ = "dq",
    /// The gradient with respect to the keys.
    DK = "dk",
    /// The gradient with respect to the values.
    DV = "dv",
    /// The gradient with respect to the bias, summed over the axes along which that is broadcast.
    DBias = "dbias",
    /// A second piece of each query, as wide as a value: a score is `q·k + qv·v`.
    Qv = "qv",
    /// The pages that hold each sequence's keys, in order: a row for each sequence, or one list for all.
    PageTable = "page_table",
    /// The boundaries between the sequences' pages, when they are in one list.
    PageIndptr = "page_indptr",
    /// One 64-bit integer, in which a GPU notes a [`Fault`](crate::Fault). A sound call leaves it as it is.
    Status = "status",
    /// How much each head's score falls for each key between it and the diagonal.
    AlibiSlopes = "alibi_slopes",
    /// One unscaled logit for each query head, which joins the softmax's denominator and has no value.
    Sinks = "sinks",
    /// The gradient with respect to the sinks.
    DSinks = "dsinks",
    /// A tensor that `score_mod` or `mask_mod` reads.
    Table0 = "table0",
    /// A second.
    Table1 = "table1",
    /// A third.
    Table2 = "table2",
    /// A fourth.
    Table3 = "table3",
    /// A fifth.
    Table4 = "table4",
    /// A sixth.
    Table5 = "table5",
    /// A seventh.
    Table6 = "table6",
    /// An eighth.
    Table7 = "table7",
    /// The gradient with respect to table 0.
    DTable0 = "dtable0",
    /// The gradient with respect to table 1.
    DTable1 = "dtable1",
    /// The gradient with respect to table 2.
    DTable2 = "dtable2",
    /// The gradient with respect to table 3.
    DTable3 = "dtable3",
    /// The gradient with respect to table 4.
    DTable4 = "dtable4",
    /// The gradient with respect to table 5.
    DTable5 = "dtable5",
    /// The gradient with respect to table 6.
    DTable6 = "dtable6",
    /// The gradient with respect to table 7.
    DTable7 = "dtable7",
    /// The [map](crate::BlockMap) of `mask_mod`'s blocks, if it was worked out beforehand.
    BlockMask = "block_mask",
    /// Keys to append to k.
    KNew = "k_new",
    /// Values to append to v.
    VNew = "v_new",
    /// The slot that each new token goes to, counted through all pages or batch entries; negative for padding.
    Slots = "slots",
    /// The cosine of each position's angle for each pair of rotated columns.
    Cos = "cos",
    /// The sine of the same.
    Sin = "sin",
    /// The position at which each new token is rotated.
    Positions = "positions",
}

impl Operand {
    /// The tensors that functions may read.
    pub const TABLES: [Self; 8] = [
        Self::Table0,
        Self::Table1,
        Self::Table2,
        Self::Table3,
        Self::Table4,
        Self::Table5,
        Self::Table6,
        Self::Table7,
    ];

    /// The gradient with respect to this operand, if there can be one.
    pub fn gradient(self) -> Option<Self> {
        Self::ALL.into_iter().find(|operand| operand.primal() == Some(self))
    }

    /// Whether attention has no such operand, and appending does.
    pub fn is_only_for_append(self) -> bool {
        matches!(self, Self::KNew | Self::VNew | Self::Slots | Self::Cos | Self::Sin | Self::Positions)
    }

    /// The operand that this is the gradient with respect to, if it is a gradient.
    pub fn primal(self) -> Option<Self> {
        match self {
            Self::DOut => Some(Self::Out),
            Self::DLse => Some(Self::Lse),
            Self::DQ => Some(Self::Q),
            Self::DK => Some(Self::K),
            Self::DV => Some(Self::V),
            Self::DBias => Some(Self::Bias),
            Self::DSinks => Some(Self::Sinks),
            Self::DTable0 => Some(Self::Table0),
            Self::DTable1 => Some(Self::Table1),
            Self::DTable2 => Some(Self::Table2),
            Self::DTable3 => Some(Self::Table3),
            Self::DTable4 => Some(Self::Table4),
            Self::DTable5 => Some(Self::Table5),
            Self::DTable6 => Some(Self::Table6),
            Self::DTable7 => Some(Self::Table7),
            _ => None,
        }
    }
}

/// One `T` for each operand that a call has. Indexing by an absent operand panics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operands<T>([Option<T>; Operand::ALL.len()]);

/// The address of each operand's first element, on the host or on a device.
pub type Addresses = Operands<u64>;

impl<T> Operands<T> {
    /// The entry for `operand`, if the call has one.
    pub fn get(&self, operand: Operand) -> Option<&T> {
        self.0[operand as usize].as_ref()
    }

    /// The entry for `operand`, to change it.
    pub fn get_mut(&mut self, operand: Operand) -> Option<&mut T> {
        self.0[operand as usize].as_mut()
    }

    /// Adds or replaces the entry for `operand`.
    pub fn set(&mut self, operand: Operand, value: T) {
        self.0[operand as usize] = Some(value);
    }

    /// The entries that are present.
    pub fn iter(&self) -> impl Iterator<Item = (Operand, &T)> {
        Operand::ALL.iter().zip(&self.0).filter_map(|(&operand, entry)| Some((operand, entry.as_ref()?)))
    }

    /// Applies `f` to each entry.
    pub fn map<U>(&self, mut f: impl FnMut(Operand, &T) -> U) -> Operands<U> {
        Operands(Operand::ALL.map(|operand| self.get(operand).map(|value| f(operand, value))))
    }
}

impl<T> Default for Operands<T> {
    fn default() -> Self {
        Self([const { None }; _])
    }
}

impl<T> Index<Operand> for Operands<T> {
    type Output = T;

    #[inline]
    fn index(&self, operand: Operand) -> &T {
        self.get(operand).unwrap_or_else(|| panic!("the call has no {}", operand.name()))
    }
}

impl<T> FromIterator<(Operand, T)> for Operands<T> {
    fn from_iter<I: IntoIterator<Item = (Operand, T)>>(entries: I) -> Self {
        let mut operands = Self::default();
        entries.into_iter().for_each(|(operand, value)| operands.set(operand, value));
        operands
    }
}

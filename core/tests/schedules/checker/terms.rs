//! The symbols that chunks hold.

use std::ops::Range;

use outrigger_core::Rank;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Term {
    /// An input chunk as the caller gave it.
    Input { rank: u16, index: u16 },
    /// An entry of [`Terms`].
    Fold(u32),
}

impl Term {
    pub fn input(rank: Rank, index: u32) -> Self {
        Self::Input { rank: rank as u16, index: index as u16 }
    }
}

/// A piece of a term that is written out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Token {
    /// A fold of this many operands, which follow.
    Fold(usize),
    Input(Term),
}

/// All the folds made so far.
#[derive(Default)]
pub struct Terms {
    /// Each fold's operands and the number of inputs under it.
    folds: Vec<(Range<usize>, u32)>,
    operands: Vec<Term>,
}

impl Terms {
    pub fn fold(&mut self, operands: impl Iterator<Item = Term>) -> Term {
        let start = self.operands.len();
        self.operands.extend(operands);
        let inputs = self.operands[start..].iter().map(|&term| self.inputs(term)).sum();
        self.folds.push((start..self.operands.len(), inputs));
        Term::Fold(self.folds.len() as u32 - 1)
    }

    /// How many inputs went into `term`, counting repeats.
    pub fn inputs(&self, term: Term) -> u32 {
        match term {
            Term::Input { .. } => 1,
            Term::Fold(fold) => self.folds[fold as usize].1,
        }
    }

    /// The term in prefix notation.
    pub fn spell(&self, term: Term) -> Vec<Token> {
        let (mut tokens, mut pending) = (Vec::new(), vec![term]);
        while let Some(term) = pending.pop() {
            let Term::Fold(fold) = term else {
                tokens.push(Token::Input(term));
                continue;
            };
            let operands = &self.operands[self.folds[fold as usize].0.clone()];
            tokens.push(Token::Fold(operands.len()));
            pending.extend(operands.iter().rev());
        }
        tokens
    }
}

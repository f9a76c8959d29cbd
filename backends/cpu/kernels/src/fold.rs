//! The operators, on one accumulator at a time.

use crate::lanes::Accumulator;

/// An operator: `finish(combine(combine(admit(a), admit(b)), admit(c)), 3)`.
pub trait Fold {
    #[inline(always)]
    fn admit<A: Accumulator>(input: A, _factor: A) -> A {
        input
    }

    fn combine<A: Accumulator>(left: A, right: A) -> A;

    #[inline(always)]
    fn finish<A: Accumulator>(total: A, _inputs: usize) -> A {
        total
    }
}

macro_rules! folds {
    ($($name:ident |$left:ident, $right:ident| $combine:expr $(, { $extra:item })?;)*) => {$(
        pub struct $name;

        impl Fold for $name {
            #[inline(always)]
            fn combine<A: Accumulator>($left: A, $right: A) -> A {
                $combine
            }

            $(#[inline(always)] $extra)?
        }
    )*};
}

folds! {
    Sum |a, b| a.plus(b);
    Prod |a, b| a.times(b);
    Min |a, b| a.least(b);
    Max |a, b| a.greatest(b);
    And |a, b| A::from_word(a.to_word() & b.to_word());
    Or |a, b| A::from_word(a.to_word() | b.to_word());
    Xor |a, b| A::from_word(a.to_word() ^ b.to_word());
    Avg |a, b| a.plus(b), {
        fn finish<A: Accumulator>(total: A, inputs: usize) -> A {
            total.divided(inputs)
        }
    };
    ScaledSum |a, b| a.plus(b), {
        fn admit<A: Accumulator>(input: A, factor: A) -> A {
            input.times(factor)
        }
    };
}

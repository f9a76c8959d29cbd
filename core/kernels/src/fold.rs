//! The operators, on one accumulator at a time.

use symcoll_core::Scalar;

use crate::lanes::Accumulator;

/// An operator on accumulators `A`: `finish(combine(combine(scale(a), scale(b)), scale(c)), 3)`.
pub trait Fold<A> {
    #[inline(always)]
    fn scale(input: A, _factor: A) -> A {
        input
    }

    fn combine(left: A, right: A) -> A;

    #[inline(always)]
    fn finish(total: A, _inputs: usize) -> A {
        total
    }
}

macro_rules! folds {
    ($($name:ident: $bound:ident |$left:ident, $right:ident| $combine:expr $(, { $extra:item })?;)*) => {$(
        pub struct $name;

        impl<A: $bound> Fold<A> for $name {
            #[inline(always)]
            fn combine($left: A, $right: A) -> A {
                $combine
            }

            $(#[inline(always)] $extra)?
        }
    )*};
}

folds! {
    Sum: Scalar |a, b| a.plus(b);
    Prod: Scalar |a, b| a.times(b);
    Min: Scalar |a, b| a.least(b);
    Max: Scalar |a, b| a.greatest(b);
    And: Scalar |a, b| A::from_word(a.to_word() & b.to_word());
    Or: Scalar |a, b| A::from_word(a.to_word() | b.to_word());
    Xor: Scalar |a, b| A::from_word(a.to_word() ^ b.to_word());
    Avg: Accumulator |a, b| a.added(b), {
        fn finish(total: A, inputs: usize) -> A {
            total.divided(inputs)
        }
    };
    ScaledSum: Scalar |a, b| a.plus(b), {
        fn scale(input: A, factor: A) -> A {
            input.times(factor)
        }
    };
}

//! Bounds-checked access to bytes for which no Rust reference may exist.

use std::marker::PhantomData;
use std::sync::atomic::AtomicU8;

use symcoll_core::executor::{Buffers, Extents};

/// A type that several processes may use at once.
///
/// # Safety
///
/// It consists of atomics and padding, so that any bytes are valid and may change at any time.
pub unsafe trait Shared {}

/// Bytes that stay mapped for `'a`. Going out of bounds is a bug in symcoll, and panics.
#[derive(Clone, Copy)]
pub struct Region<'a, const WRITABLE: bool = true> {
    start: *mut u8,
    length: usize,
    memory: PhantomData<&'a [AtomicU8]>,
}

/// A region that can only be read.
pub type Source<'a> = Region<'a, false>;

impl<'a> Source<'a> {
    /// The caller's input.
    #[inline(always)]
    pub fn readable(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr().cast_mut(), length: bytes.len(), memory: PhantomData }
    }
}

#[expect(clippy::len_without_is_empty, reason = "it is not a collection")]
impl<'a, const WRITABLE: bool> Region<'a, WRITABLE> {
    /// The address of its first byte.
    #[inline(always)]
    pub fn start(self) -> *mut u8 {
        self.start
    }

    /// Its size in bytes.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.length
    }

    /// The `length` bytes from `offset`.
    #[inline(always)]
    pub fn part(self, offset: usize, length: usize) -> Self {
        assert!(offset <= self.length && length <= self.length - offset);
        Self { start: self.start.wrapping_add(offset), length, memory: PhantomData }
    }

    /// The same bytes, for reading only.
    #[inline(always)]
    pub fn source(self) -> Source<'a> {
        Source { start: self.start, length: self.length, memory: PhantomData }
    }
}

impl<'a> Region<'a> {
    /// # Safety
    ///
    /// The bytes must stay mapped for `'a`, and no reference to them be in use while they are.
    #[inline(always)]
    pub(super) unsafe fn from_raw(start: *mut u8, length: usize) -> Self {
        Self { start, length, memory: PhantomData }
    }

    /// The caller's output.
    #[inline(always)]
    pub fn writable(bytes: &'a mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), length: bytes.len(), memory: PhantomData }
    }

    /// The input and the output of a collective.
    #[inline(always)]
    pub fn of(buffers: Buffers<'a>, Extents { input, output }: &Extents) -> (Source<'a>, Self) {
        let (read, written) = match buffers {
            Buffers::Apart(read, written) => (Source::readable(read), Self::writable(written)),
            Buffers::InPlace(both) => {
                let both = Self::writable(both);
                (both.source(), both)
            }
        };
        (read.part(input.start, input.len()), written.part(output.start, output.len()))
    }

    /// The `T` at `offset`, which is aligned for it.
    #[inline(always)]
    pub fn get<T: Shared>(self, offset: usize) -> &'a T {
        let address = self.part(offset, size_of::<T>()).start.cast::<T>();
        assert!(address.is_aligned());
        // SAFETY: it is in bounds and aligned, and a `Shared` type may change under a reference.
        unsafe { &*address }
    }

    /// Copies `source`, which is as long and lies elsewhere, while peers may be using either side.
    #[inline(always)]
    pub fn copy_from(self, source: Source) {
        assert!(self.length == source.length);
        // SAFETY: both regions are mapped for this length, and this copy tolerates races.
        unsafe { symcoll_kernels::copy(self.start, source.start, self.length) };
    }

    /// The whole region, which is one aligned word of up to 8 bytes, read at once.
    #[inline(always)]
    pub fn load(self) -> u64 {
        assert!(self.is_word());
        // SAFETY: the word is mapped and aligned.
        unsafe { symcoll_kernels::load_word(self.start, self.length) }
    }

    /// The reverse of [`Self::load`].
    #[inline(always)]
    pub fn store(self, word: u64) {
        assert!(self.is_word());
        // SAFETY: the word is mapped and aligned.
        unsafe { symcoll_kernels::store_word(self.start, self.length, word) }
    }

    #[inline(always)]
    pub(super) fn is_word(self) -> bool {
        matches!(self.length, 1 | 2 | 4 | 8) && self.start.addr() & (self.length - 1) == 0
    }

    /// Fills it with zeros.
    pub fn clear(self) {
        static ZEROS: [u8; 4096] = [0; 4096];
        for offset in (0..self.length).step_by(ZEROS.len()) {
            let zeros = &ZEROS[..ZEROS.len().min(self.length - offset)];
            self.part(offset, zeros.len()).copy_from(Source::readable(zeros));
        }
    }

    /// Starts to fetch the cache line at `offset`.
    #[inline(always)]
    pub fn prefetch(self, offset: usize) {
        symcoll_kernels::prefetch(self.start.wrapping_add(offset));
    }
}

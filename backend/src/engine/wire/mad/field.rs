//! Fields of any width at any bit, as management datagrams have them.

/// A big-endian field. Whoever uses it has bytes that are long enough for its layout.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Field {
    pub start: usize,
    pub bits: usize,
    /// Its place in its layout, which is its bit in a query's ComponentMask.
    pub component: usize,
}

impl Field {
    /// The bytes that it lies in.
    pub fn bytes(self, of: &[u8]) -> &[u8] {
        &of[self.start / 8..(self.start + self.bits).div_ceil(8)]
    }

    pub fn bytes_mut(self, of: &mut [u8]) -> &mut [u8] {
        &mut of[self.start / 8..(self.start + self.bits).div_ceil(8)]
    }

    /// The greatest value, for a field of at most 128 bits.
    pub fn max(self) -> u128 {
        u128::MAX >> (128 - self.bits)
    }

    /// Those bytes as a number, and how many of its low bits are another field's.
    fn window(self, of: &[u8]) -> (u128, usize) {
        let bytes = self.bytes(of).iter();
        let value = bytes.fold(0, |value, &byte| value << 8 | u128::from(byte));
        (value, (self.start + self.bits).wrapping_neg() % 8)
    }

    /// `T` must be as wide as the field.
    pub fn get<T: TryFrom<u128>>(self, of: &[u8]) -> T {
        let (window, shift) = self.window(of);
        let value = T::try_from(window >> shift & self.max());
        value.ok().expect("the type holds the field")
    }

    pub fn is_set(self, of: &[u8]) -> bool {
        self.get::<u128>(of) != 0
    }

    /// Keeps the low bits of a value that is too wide.
    pub fn set(self, of: &mut [u8], value: impl Into<u128>) {
        let (window, shift) = self.window(of);
        let window = window & !(self.max() << shift) | (value.into() & self.max()) << shift;
        let (bytes, all) = (self.bytes_mut(of), window.to_be_bytes());
        bytes.copy_from_slice(&all[all.len() - bytes.len()..]);
    }

    pub fn copy(self, from: &[u8], to: &mut [u8]) {
        self.set(to, self.get::<u128>(from));
    }

    pub fn is_same(self, one: &[u8], other: &[u8]) -> bool {
        match self.bits {
            ..128 => self.get::<u128>(one) == self.get(other),
            _ => self.bytes(one) == self.bytes(other),
        }
    }

    /// The same field, where its layout follows those with these fields.
    pub fn after(self, earlier: &[Self]) -> Self {
        let bits: usize = earlier.iter().map(|field| field.bits).sum();
        Self {
            start: self.start + bits,
            component: self.component + earlier.len(),
            ..self
        }
    }
}

/// Makes a module with a `Field` for each name, all of them in `FIELDS`, and their size in `BYTES`.
macro_rules! layout {
    ($($(#[$doc:meta])* $module:ident { $($name:ident: $bits:expr),* $(,)? })*) => {$(
        $(#[$doc])*
        #[allow(dead_code, reason = "not every layout has a use for its list and its size")]
        pub mod $module {
            use $crate::engine::wire::mad::Field;
            $crate::engine::wire::mad::field::layout!(@ 0, 0; $($name: $bits,)*);
            pub const FIELDS: &[Field] = &[$($name),*];
            pub const BYTES: usize = (0 $(+ $bits)*) / 8;
        }
    )*};
    (@ $start:expr, $component:expr;) => {};
    (@ $start:expr, $component:expr; $name:ident: $bits:expr, $($rest:tt)*) => {
        pub const $name: Field = Field { start: $start, bits: $bits, component: $component };
        $crate::engine::wire::mad::field::layout!(@ $name.start + $name.bits, $name.component + 1; $($rest)*);
    };
}
pub(super) use layout;

/// Sets several fields: `set_fields!(bytes, LID = 1_u16, LMC = 0_u8)`.
macro_rules! set_fields {
    ($bytes:expr, $($field:path = $value:expr),* $(,)?) => {{
        $(let value = $value; $field.set(&mut $bytes[..], value);)*
    }};
}
pub(in crate::engine) use set_fields;

#[cfg(test)]
mod tests {
    layout! { sample { FLAG: 1, ODD: 19, NIBBLE: 4, GID: 128 } }

    #[test]
    fn a_field_changes_its_own_bits_and_no_others() {
        let mut bytes = [0xff; sample::BYTES];
        set_fields!(bytes, sample::ODD = 0xf1_2345_u32, sample::GID = 7_u8);
        assert_eq!(bytes[..4], [0x92, 0x34, 0x5f, 0]);
        assert_eq!(sample::ODD.get::<u32>(&bytes), 0x1_2345);
        assert_eq!(sample::GID.get::<u128>(&bytes), 7);
    }
}

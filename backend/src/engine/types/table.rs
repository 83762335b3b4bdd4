//! A table of objects, named by handles that go stale.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

const INDEX_BITS: u32 = 18;
/// What each reuse of an index adds to its handle.
const GENERATION: u32 = 1 << INDEX_BITS;
/// A handle is also a QP number or the top of a key, so it has 24 bits.
const HANDLES: u32 = 1 << 24;
/// The lowest handle. Zero means "none", and the low QP numbers are special.
const FIRST: u32 = 16;
/// The highest index would make the multicast QP number.
const LAST: u32 = GENERATION - 2;
/// A freed index waits behind this many others. The numbers of a first boot, and with them the
/// waits that a seed of chaos stands for, depend on it.
const QUARANTINE: usize = 64;
/// The most objects in a table.
pub const CAPACITY: u32 = 262_000;

/// Names an object of the kind `K`, which may be gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Handle<K>(u32, PhantomData<K>);

macro_rules! kinds {
    ($($kind:ident $handle:ident,)*) => {
        /// Tells handles apart in the layers that don't know the objects.
        pub mod kind {
            $(#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)] pub enum $kind {})*
        }
        $(pub type $handle = Handle<kind::$kind>;)*
    };
}

kinds! {
    Context ContextHandle,
    Pd PdHandle,
    Xrcd XrcdHandle,
    Key KeyHandle,
    Cq CqHandle,
    Srq SrqHandle,
    Qp QpHandle,
    Flow FlowHandle,
}

impl<K> Handle<K> {
    pub fn from_raw(raw: u32) -> Self {
        Self(raw, PhantomData)
    }

    pub fn raw(self) -> u32 {
        self.0
    }
}

fn index(handle: u32) -> usize {
    (handle % GENERATION) as usize
}

/// Gives out no handle twice until it has been through all 16 million, so that a QP number or a key
/// which a peer remembers names nothing. Indexing is for handles that the engine keeps valid; those
/// from a guest go through `get`.
pub struct Table<K, T> {
    /// Without gaps, in no order.
    objects: Vec<(u32, T)>,
    /// For each index, where its object is. Any other index has a stale place.
    places: Vec<u32>,
    /// The next handle of each free index that has one left.
    free: VecDeque<u32>,
    /// The indices that have been through all their handles.
    spent: VecDeque<u32>,
    /// The lowest index that was never used.
    fresh: u32,
    kind: PhantomData<K>,
}

impl<K, T> Default for Table<K, T> {
    fn default() -> Self {
        Self {
            objects: Vec::new(),
            places: Vec::new(),
            free: VecDeque::new(),
            spent: VecDeque::new(),
            fresh: FIRST,
            kind: PhantomData,
        }
    }
}

impl<K, T> Table<K, T> {
    pub fn len(&self) -> usize {
        self.objects.len()
    }

    /// Adds the object that `make` makes for its handle. The caller keeps the table within
    /// `CAPACITY`.
    pub fn insert_with(&mut self, make: impl FnOnce(Handle<K>) -> T) -> Handle<K> {
        let handle = self.take_handle();
        if self.places.len() <= index(handle) {
            self.places.resize(index(handle) + 1, 0);
        }
        self.places[index(handle)] = u32::try_from(self.objects.len()).unwrap_or(u32::MAX);
        self.objects.push((handle, make(Handle::from_raw(handle))));
        Handle::from_raw(handle)
    }

    pub fn insert(&mut self, value: T) -> Handle<K> {
        self.insert_with(|_| value)
    }

    fn take_handle(&mut self) -> u32 {
        if self.free.len() <= QUARANTINE && self.fresh <= LAST {
            self.fresh += 1;
            return self.fresh - 1;
        }
        let handle = self.free.pop_front().or_else(|| self.spent.pop_front());
        handle.expect("there are more indices than objects")
    }

    fn retire(&mut self, handle: u32) {
        match handle + GENERATION {
            next if next < HANDLES => self.free.push_back(next),
            next => self.spent.push_back(next - HANDLES),
        }
    }

    pub fn remove(&mut self, handle: Handle<K>) -> Option<T> {
        let raw = handle.0;
        self.get(handle)?;
        let place = self.places[index(raw)];
        let (_, value) = self.objects.swap_remove(place as usize);
        if let Some(&(moved, _)) = self.objects.get(place as usize) {
            self.places[index(moved)] = place;
        }
        self.retire(raw);
        Some(value)
    }

    /// Drops every object, and remembers which handles have been used.
    pub fn clear(&mut self) {
        for (handle, _) in std::mem::take(&mut self.objects) {
            self.retire(handle);
        }
        self.places = Vec::new();
    }

    #[inline]
    pub fn get(&self, handle: Handle<K>) -> Option<&T> {
        let place = *self.places.get(index(handle.0))?;
        let (current, value) = self.objects.get(place as usize)?;
        (*current == handle.0).then_some(value)
    }

    /// Has the processor start to fetch the object, if there is one.
    #[inline]
    pub fn prefetch(&self, handle: Handle<K>) {
        let place = self.places.get(index(handle.0));
        if let Some(object) = place.and_then(|&place| self.objects.get(place as usize)) {
            crate::memory::prefetch(object);
        }
    }

    #[inline]
    pub fn get_mut(&mut self, handle: Handle<K>) -> Option<&mut T> {
        let place = *self.places.get(index(handle.0))?;
        let (current, value) = self.objects.get_mut(place as usize)?;
        (*current == handle.0).then_some(value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Handle<K>, &T)> + Clone {
        let objects = self.objects.iter();
        objects.map(|(handle, value)| (Handle::from_raw(*handle), value))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Handle<K>, &mut T)> {
        let objects = self.objects.iter_mut();
        objects.map(|(handle, value)| (Handle::from_raw(*handle), value))
    }
}

impl<K, T> Index<Handle<K>> for Table<K, T> {
    type Output = T;

    #[inline]
    fn index(&self, handle: Handle<K>) -> &T {
        self.get(handle).expect("an object outlives its users")
    }
}

impl<K, T> IndexMut<Handle<K>> for Table<K, T> {
    #[inline]
    fn index_mut(&mut self, handle: Handle<K>) -> &mut T {
        self.get_mut(handle).expect("an object outlives its users")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_returns_only_after_all_the_others() {
        let mut table = Table::<kind::Qp, ()>::default();
        let mut seen = vec![false; HANDLES as usize];
        let usable = (LAST - FIRST + 1) * (HANDLES / GENERATION);
        for _ in 0..usable {
            let handle = table.take_handle();
            assert!(!std::mem::replace(&mut seen[handle as usize], true));
            table.retire(handle);
        }
        assert!(!seen[vrdma_abi::MULTICAST_QP_NUM as usize]);
        assert_eq!(table.take_handle(), FIRST);
    }

    #[test]
    fn removing_an_object_keeps_the_others_and_makes_its_handle_stale() {
        let mut table = Table::<kind::Qp, char>::default();
        let [a, b, c] = ['a', 'b', 'c'].map(|value| table.insert(value));
        assert_eq!([table.remove(a), table.remove(a)], [Some('a'), None]);
        assert_eq!(
            [a, b, c].map(|h| table.get(h)),
            [None, Some(&'b'), Some(&'c')]
        );
        table.clear();
        let d = table.insert('d');
        assert_eq!([b, c, d].map(|h| table.get(h)), [None, None, Some(&'d')]);
    }
}

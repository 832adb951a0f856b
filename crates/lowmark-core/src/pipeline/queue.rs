//! Which partition gets the next free slot.

/// The partitions that have work, as a binary heap whose keys can change: the fewest running
/// records first, and among equals the one that was served longest ago.
#[derive(Default)]
pub(super) struct PartitionQueue {
    heap: Vec<Entry>,
    /// Each partition's place in the heap.
    places: Vec<Option<usize>>,
}

#[derive(Clone, Copy)]
struct Entry {
    rank: (usize, u64),
    partition: usize,
}

impl PartitionQueue {
    pub(super) fn first(&self) -> Option<usize> {
        self.heap.first().map(|entry| entry.partition)
    }

    pub(super) fn contains(&self, partition: usize) -> bool {
        self.places.get(partition).is_some_and(Option::is_some)
    }

    pub(super) fn set(&mut self, partition: usize, running: usize, last_served: u64) {
        if self.places.len() <= partition {
            self.places.resize(partition + 1, None);
        }
        let entry = Entry { rank: (running, last_served), partition };
        let place = self.places[partition].unwrap_or_else(|| {
            self.heap.push(entry);
            self.heap.len() - 1
        });
        self.sift(place, entry);
    }

    #[inline]
    pub(super) fn remove(&mut self, partition: usize) {
        let Some(place) = self.places.get_mut(partition).and_then(Option::take) else { return };
        let last = self.heap.pop().expect("a placed partition is in the heap");
        if place < self.heap.len() {
            self.sift(place, last);
        }
    }

    /// Puts `entry` where it belongs, starting from a hole at `place`.
    fn sift(&mut self, mut place: usize, entry: Entry) {
        while place > 0 && entry.rank < self.heap[(place - 1) / 2].rank {
            self.put(place, self.heap[(place - 1) / 2]);
            place = (place - 1) / 2;
        }
        while let Some(left) = self.heap.get(2 * place + 1) {
            let right = self.heap.get(2 * place + 2).is_some_and(|right| right.rank < left.rank);
            let child = 2 * place + 1 + usize::from(right);
            if entry.rank <= self.heap[child].rank {
                break;
            }
            self.put(place, self.heap[child]);
            place = child;
        }
        self.put(place, entry);
    }

    fn put(&mut self, place: usize, entry: Entry) {
        self.heap[place] = entry;
        self.places[entry.partition] = Some(place);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn agrees_with_a_search_for_the_minimum() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut queue, mut model) = (PartitionQueue::default(), BTreeMap::new());
        for served in 0..20_000 {
            let partition = random.usize(..40);
            if random.bool() {
                let running = random.usize(..5);
                queue.set(partition, running, served);
                model.insert(partition, (running, served));
            } else {
                queue.remove(partition);
                model.remove(&partition);
            }
            assert_eq!(queue.first(), model.iter().min_by_key(|entry| entry.1).map(|e| *e.0));
        }
    }
}

//! The series that wait to be written. Sources take turns. On overflow, the source with the most
//! series loses one.

use std::collections::VecDeque;

use super::correlator::Series;

pub(super) const CAPACITY: usize = 1000;

#[derive(Default)]
pub(super) struct Backlog {
    /// One queue for each source, none of them empty.
    lanes: VecDeque<VecDeque<Series>>,
}

impl Backlog {
    /// Brings the series up to date if it is waiting, which costs no further write.
    pub(super) fn merge(&mut self, series: &Series) -> bool {
        // Only a repeat can be waiting.
        let lane = if series.count > 1 {
            self.lane(series)
        } else {
            None
        };
        let waiting =
            lane.and_then(|lane| lane.iter_mut().rfind(|waiting| waiting.id == series.id));
        waiting.map(|waiting| waiting.clone_from(series)).is_some()
    }

    /// Returns whether a series, this or another, was dropped because the backlog is full.
    pub(super) fn push(&mut self, series: Series) -> bool {
        match self.lane(&series) {
            Some(lane) => lane.push_back(series),
            None => self.lanes.push_back([series].into()),
        }
        let overflows = self.len() > CAPACITY;
        if overflows {
            self.lanes
                .iter_mut()
                .max_by_key(|lane| lane.len())
                .and_then(VecDeque::pop_back);
            self.lanes.retain(|lane| !lane.is_empty());
        }
        overflows
    }

    pub(super) fn pop(&mut self) -> Option<Series> {
        let mut lane = self.lanes.pop_front()?;
        let series = lane.pop_front();
        if !lane.is_empty() {
            self.lanes.push_back(lane);
        }
        series
    }

    pub(super) fn len(&self) -> usize {
        self.lanes.iter().map(VecDeque::len).sum()
    }

    fn lane(&mut self, series: &Series) -> Option<&mut VecDeque<Series>> {
        self.lanes.iter_mut().find(|lane| {
            lane.front()
                .is_some_and(|first| first.source == series.source)
        })
    }
}

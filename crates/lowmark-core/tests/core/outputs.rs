//! The memory of queued outputs.

use lowmark_core::{
    Action, CommitError, Delivery, Event, OutputMode, OutputRecord, Outputs, Written,
};

use crate::helpers::*;

#[test]
fn an_output_that_waits_does_not_keep_the_memory_of_those_that_were_written() {
    let mut test = TestMember::new(SETTINGS);
    test.member.use_outputs(OutputMode::AtLeastOnce, Some(ms(1000)), ms(0));
    test.assign(0, found(Some((0, ""))));
    let output = [OutputRecord { payload: Some([0; 100].into()), ..OutputRecord::default() }];
    let rounds = 100;
    let memory = allocation_counter::measure(|| {
        for offset in 0..rounds {
            let started = test.run(offset..offset + 1);
            started[0].tickets.borrow_mut()[0].outputs = Outputs::new(&output);
            // They stand for other partitions' outputs.
            (0..500).for_each(|_| drop(Outputs::new(&output)));
            started[0].end(DONE);
            test.member.tick(test.now);
            let Some(Action::Write(write)) = test.member.poll() else { panic!("no write") };
            let deliveries = vec![Delivery::Waiting("no leader".into()); write.outputs.len()];
            test.tell(Event::Written(Written {
                deliveries,
                result: Err(CommitError::OutputRefused),
            }));
        }
    });
    assert!(memory.bytes_current < rounds * 4000, "{memory:?}");
}

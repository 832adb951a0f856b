//! How large the batches are, after a broker has found one too large.

use kafka_protocol::ResponseError::MessageTooLarge;
use lowmark_core::Delivery;
use lowmark_wire::Purpose;

use crate::script::{Reply, Script, output};

fn sender() -> Script {
    Script::new(Purpose::Outputs)
}

/// Writes values of these sizes to a topic with this limit. Returns how many were refused, and the batches sent.
fn write(script: &mut Script, sizes: &[usize], limit: usize) -> (usize, usize) {
    let (outputs, mut batches) = (Vec::from_iter(sizes.iter().map(|&it| output("t", it))), 0);
    let written = script.write(&outputs, |sizes| {
        batches += 1;
        if sizes.iter().sum::<usize>() > limit {
            Reply::Error(MessageTooLarge)
        } else {
            Reply::Taken
        }
    });
    (written.deliveries.iter().filter(|it| **it != Delivery::Acknowledged).count(), batches)
}

#[test]
fn one_large_output_leaves_the_batches_as_they_were() {
    let (mut sender, mut sizes) = (sender(), vec![100; 500]);
    sizes[250] = 200_000;
    assert_eq!(write(&mut sender, &sizes, 100_000).0, 1);
    assert_eq!(write(&mut sender, &[100; 900], 100_000), (0, 1));
}

#[test]
fn many_large_outputs_cost_one_request_each() {
    let (refused, batches) = write(&mut sender(), &[2000; 1000], 1000);
    assert!(refused == 1000 && batches < 1020, "{batches}");
}

#[test]
fn batches_keep_to_a_topics_limit_and_grow_when_that_is_raised() {
    let mut sender = sender();
    let (refused, batches) = write(&mut sender, &[100; 10_000], 10_000);
    assert!(refused == 0 && batches < 200, "{batches}");
    let grown = (0..20).map(|_| write(&mut sender, &[100; 10_000], usize::MAX)).last();
    assert!(grown.unwrap().1 < 5, "{grown:?}");
}

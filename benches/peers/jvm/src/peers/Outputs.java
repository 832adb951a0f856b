package peers;

import io.confluent.parallelconsumer.ParallelConsumerOptions;
import io.confluent.parallelconsumer.ParallelConsumerOptions.CommitMode;
import io.confluent.parallelconsumer.ParallelStreamProcessor;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.serialization.StringSerializer;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;

/** The contenders that write each record to an output topic, in a transaction every 100 ms. */
final class Outputs {
  private Outputs() {}

  /** Each of its threads waits for its output's acknowledgement, so nothing lingers. */
  static void parallelConsumer(Meter meter, boolean eager) throws InterruptedException {
    Map<String, Object> properties =
        Map.of(
            "bootstrap.servers", meter.config.brokers(),
            "transactional.id", meter.config.group(),
            "linger.ms", 0,
            "batch.size", 1 << 17);
    ParallelConsumerOptions<String, byte[]> options =
        Main.options(meter, 1000).toBuilder()
            .producer(
                new KafkaProducer<>(properties, new StringSerializer(), new ByteArraySerializer()))
            .commitMode(CommitMode.PERIODIC_TRANSACTIONAL_PRODUCER)
            .commitInterval(Duration.ofMillis(100))
            .allowEagerProcessingDuringTransactionCommit(eager)
            .build();
    ParallelStreamProcessor<String, byte[]> processor =
        ParallelStreamProcessor.createEosStreamProcessor(options);
    processor.subscribe(List.of(meter.config.topic()));
    String topic = outputTopic(meter);
    processor.pollAndProduce(
        context -> {
          meter.handleBlocking(context.value());
          return new ProducerRecord<>(topic, context.key(), context.value());
        });
    meter.done.await();
    processor.closeDrainFirst();
  }

  /** With a handler that waits, each partition has a thread. */
  static void streams(Meter meter) throws InterruptedException {
    Properties properties = new Properties();
    properties.putAll(
        Map.of(
            "bootstrap.servers", meter.config.brokers(),
            "application.id", meter.config.group(),
            "processing.guarantee", "exactly_once_v2",
            "num.stream.threads", meter.waits() ? 16 : 2,
            "max.poll.records", meter.waits() ? 100 : 10_000,
            "receive.buffer.bytes", 1 << 20,
            "fetch.max.wait.ms", 10,
            "batch.size", 1 << 17,
            "default.key.serde", Serdes.ByteArraySerde.class,
            "default.value.serde", Serdes.ByteArraySerde.class));
    StreamsBuilder builder = new StreamsBuilder();
    builder.stream(meter.config.topic(), Consumed.with(Serdes.ByteArray(), Serdes.ByteArray()))
        .peek((key, value) -> meter.handleBlocking(value))
        .to(outputTopic(meter));
    try (KafkaStreams streams = new KafkaStreams(builder.build(), properties)) {
      streams.start();
      meter.done.await();
    }
  }

  private static String outputTopic(Meter meter) {
    return meter.config.group() + ".out";
  }
}

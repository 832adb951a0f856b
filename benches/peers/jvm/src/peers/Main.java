package peers;

import com.google.gson.Gson;
import io.confluent.parallelconsumer.ParallelConsumerOptions;
import io.confluent.parallelconsumer.ParallelStreamProcessor;
import io.confluent.parallelconsumer.reactor.ReactorProcessor;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Semaphore;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteBufferDeserializer;
import org.apache.kafka.common.serialization.Deserializer;
import org.apache.kafka.common.serialization.StringDeserializer;
import reactor.core.publisher.Mono;
import reactor.core.scheduler.Schedulers;

/** Runs a contender once: {@code Main CONTENDER CONFIG_AS_JSON}. It prints the sample as JSON. */
public final class Main {
  private Main() {}

  public static void main(String[] arguments) throws Exception {
    Meter meter = new Meter(new Gson().fromJson(arguments[1], Meter.RunConfig.class));
    switch (arguments[0]) {
      case "parallel-consumer" -> core(meter);
      case "parallel-consumer-reactor" -> reactor(meter);
      case "parallel-consumer-transactional" -> Outputs.parallelConsumer(meter, false);
      case "parallel-consumer-transactional-eager" -> Outputs.parallelConsumer(meter, true);
      case "kafka-streams" -> Outputs.streams(meter);
      case "kafka-clients" -> plain(meter);
      case "kafka-clients-poll" -> pollOnly(meter);
      default -> throw new IllegalArgumentException("no such contender: " + arguments[0]);
    }
    System.out.println(new Gson().toJson(meter.sample()));
    System.exit(0);
  }

  private static Map<String, Object> properties(Meter.RunConfig config, boolean commits) {
    return Map.of(
        "bootstrap.servers", config.brokers(),
        "group.id", config.group(),
        "enable.auto.commit", String.valueOf(commits),
        "auto.commit.interval.ms", 1000,
        "max.poll.records", 10_000,
        "receive.buffer.bytes", 1 << 20,
        "fetch.max.wait.ms", 10);
  }

  /** Parallel Consumer compares keys, and arrays compare by identity, so the keys are strings. */
  private static KafkaConsumer<String, byte[]> consumer(Meter.RunConfig config, boolean commits) {
    Deserializer<byte[]> values = new ByteArrayDeserializer();
    return new KafkaConsumer<>(properties(config, commits), new StringDeserializer(), values);
  }

  static ParallelConsumerOptions<String, byte[]> options(Meter meter, int slotsWithoutWait) {
    int slots = meter.waits() ? meter.config.slots() : slotsWithoutWait;
    return ParallelConsumerOptions.<String, byte[]>builder()
        .consumer(consumer(meter.config, false))
        .ordering(ParallelConsumerOptions.ProcessingOrder.KEY)
        .maxConcurrency(slots)
        .messageBufferSize(Math.max(20_000, 2 * slots))
        .commitInterval(Duration.ofSeconds(1))
        .build();
  }

  private static void core(Meter meter) throws InterruptedException {
    ParallelStreamProcessor<String, byte[]> processor =
        ParallelStreamProcessor.createEosStreamProcessor(options(meter, 2));
    processor.subscribe(List.of(meter.config.topic()));
    processor.poll(context -> meter.handleBlocking(context.value()));
    meter.done.await();
    processor.closeDrainFirst();
  }

  private static void reactor(Meter meter) throws InterruptedException {
    ReactorProcessor<String, byte[]> processor =
        new ReactorProcessor<>(options(meter, 10_000), Schedulers::immediate);
    processor.subscribe(List.of(meter.config.topic()));
    processor.react(
        context -> {
          byte[] value = context.value();
          long began = System.nanoTime();
          // Parallel Consumer never finishes a record whose Mono is empty, so this one has a value.
          Mono<Long> work =
              meter.waits()
                  ? Mono.delay(Meter.waitOf(value)).doOnNext(zero -> meter.waited(value, began))
                  : Mono.just(0L);
          return work.doOnNext(zero -> meter.count());
        });
    meter.done.await();
    processor.closeDrainFirst();
  }

  /** A thread pool behind a semaphore, with auto-commit and no order. */
  private static void plain(Meter meter) throws InterruptedException {
    Semaphore slots = new Semaphore(meter.waits() ? meter.config.slots() : 10_000);
    try (KafkaConsumer<String, byte[]> consumer = consumer(meter.config, true);
        ExecutorService pool =
            meter.waits()
                ? Executors.newVirtualThreadPerTaskExecutor()
                : Executors.newFixedThreadPool(1)) {
      consumer.subscribe(List.of(meter.config.topic()));
      while (meter.done.getCount() > 0) {
        for (ConsumerRecord<String, byte[]> record : consumer.poll(Duration.ofMillis(100))) {
          slots.acquire();
          pool.execute(
              () -> {
                meter.handleBlocking(record.value());
                slots.release();
              });
        }
      }
    }
  }

  /** {@code poll} and nothing else, with auto-commit. Keys and values are not copied. */
  private static void pollOnly(Meter meter) {
    boolean readsValues = meter.config.work().equals("yield");
    Deserializer<ByteBuffer> buffers = new ByteBufferDeserializer();
    try (KafkaConsumer<ByteBuffer, ByteBuffer> consumer =
        new KafkaConsumer<>(properties(meter.config, true), buffers, buffers)) {
      consumer.subscribe(List.of(meter.config.topic()));
      while (meter.done.getCount() > 0) {
        for (ConsumerRecord<ByteBuffer, ByteBuffer> record : consumer.poll(Duration.ofMillis(100))) {
          if (readsValues) {
            meter.read(record.value());
          }
          meter.count();
        }
      }
    }
  }
}

package peers;

import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.atomic.LongAdder;
import java.util.concurrent.locks.LockSupport;

/** The handler that every JVM peer calls, and its measurement, as in {@code meter.rs}. */
final class Meter {
  record RunConfig(
      String brokers,
      String topic,
      String group,
      String work,
      Integer slots,
      long records,
      long from,
      long to) {}

  private record CounterSnapshot(long at, long cpu, long handlerNanos) {}

  final RunConfig config;
  final CountDownLatch done = new CountDownLatch(1);
  private final AtomicLong handled = new AtomicLong();
  private final LongAdder handlerNanos = new LongAdder();
  private final com.sun.management.OperatingSystemMXBean system =
      ManagementFactory.getPlatformMXBean(com.sun.management.OperatingSystemMXBean.class);
  private volatile CounterSnapshot start;
  private volatile CounterSnapshot end;

  /** The bytes that were read are kept, so that the compiler keeps the reads. */
  private byte sum;

  Meter(RunConfig config) {
    this.config = config;
  }

  /** Only the workloads whose handler waits set the slots. */
  boolean waits() {
    return config.slots() != null;
  }

  /** Reads a byte in each cache line of a value. */
  void read(ByteBuffer value) {
    for (int at = value.position(); at < value.limit(); at += 64) {
      sum ^= value.get(at);
    }
  }

  static Duration waitOf(byte[] value) {
    return Duration.ofMillis((value[0] & 0xff) | (value[1] & 0xff) << 8);
  }

  void handleBlocking(byte[] value) {
    if (waits()) {
      long began = System.nanoTime();
      long until = began + waitOf(value).toNanos();
      for (long now = began; now < until; now = System.nanoTime()) {
        LockSupport.parkNanos(until - now);
      }
      waited(value, began);
    }
    count();
  }

  void waited(byte[] value, long began) {
    handlerNanos.add((System.nanoTime() - began) * value[2]);
  }

  void count() {
    long count = handled.incrementAndGet();
    if (count == config.from()) {
      start = snapshot();
    }
    if (count == config.to()) {
      end = snapshot();
    }
    if (count == config.records()) {
      done.countDown();
    }
  }

  Map<String, Number> sample() throws IOException {
    double nanos = end.at() - start.at();
    String peak =
        Files.readAllLines(Path.of("/proc/self/status")).stream()
            .filter(line -> line.startsWith("VmHWM:"))
            .findFirst()
            .orElseThrow();
    return Map.of(
        "handled", handled.get(),
        "rate", (config.to() - config.from()) * 1e9 / nanos,
        "busy_slots", (end.handlerNanos() - start.handlerNanos()) / nanos,
        "busy_cores", (end.cpu() - start.cpu()) / nanos,
        "peak_mebibytes", Long.parseLong(peak.replaceAll("\\D", "")) / 1024.0);
  }

  private CounterSnapshot snapshot() {
    return new CounterSnapshot(System.nanoTime(), system.getProcessCpuTime(), handlerNanos.sum());
  }
}

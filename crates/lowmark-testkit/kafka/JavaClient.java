import java.io.*;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.*;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import org.apache.kafka.clients.admin.*;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.ElectionType;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.ElectionNotNeededException;
import org.apache.kafka.common.quota.*;
import org.apache.kafka.common.serialization.*;

/**
 * Apache Kafka's own clients, which `src/java.rs` drives. Each line of standard input is a command.
 * Its answer is any number of lines, and then "ok" or "error" with the reason.
 *
 * <p>Bytes are written as "x" and their hexadecimal digits, and null as "-".
 */
public class JavaClient {
  private static final HexFormat HEX = HexFormat.of();

  private final String brokers;
  private final Admin admin;
  private final PrintWriter out = new PrintWriter(System.out);
  private final Map<String, Producer<byte[], byte[]>> producers = new HashMap<>();
  private final Map<String, Consumer<byte[], byte[]>> consumers = new HashMap<>();
  private final List<Future<RecordMetadata>> sent = new ArrayList<>();

  private JavaClient(String brokers) {
    this.brokers = brokers;
    admin = Admin.create(Map.of("bootstrap.servers", brokers, "request.timeout.ms", 15_000));
  }

  public static void main(String[] arguments) throws IOException {
    var client = new JavaClient(arguments[0]);
    var in = new BufferedReader(new InputStreamReader(System.in));
    for (String line; (line = in.readLine()) != null; client.out.flush()) {
      try {
        client.run(new Scanner(line));
        client.out.println("ok");
      } catch (Exception error) {
        client.out.println("error " + error.toString().replace('\n', ' '));
      }
    }
    System.exit(0);
  }

  private void run(Scanner words) throws Exception {
    switch (words.next()) {
      case "create" -> create(words.next(), words.nextInt(), nodes(words.next()), settings(words));
      case "assign" -> assign(partition(words), nodes(words.next()));
      case "quota" -> quota(words.next(), words.hasNext() ? Double.valueOf(words.next()) : null);
      case "producer" -> addProducer(words.next(), settings(words));
      case "begin" -> producers.get(words.next()).beginTransaction();
      case "commit" -> producers.get(words.next()).commitTransaction();
      case "abort" -> producers.get(words.next()).abortTransaction();
      case "send" -> send(producers.get(words.next()), partition(words), words);
      case "flush" -> flush(producers.get(words.next()));
      case "end" -> out.println(end(consumer(words.next()), partition(words)));
      case "read" -> read(consumer(words.next()), partition(words), words.nextLong());
      default -> throw new IllegalArgumentException("no such command");
    }
  }

  private void create(String topic, int count, List<Integer> replicas, Map<String, String> settings)
      throws Exception {
    var assignment = new HashMap<Integer, List<Integer>>();
    for (int partition = 0; partition < count; partition++) assignment.put(partition, replicas);
    admin.createTopics(List.of(new NewTopic(topic, assignment).configs(settings))).all().get();
  }

  private void assign(TopicPartition partition, List<Integer> replicas) throws Exception {
    var assignment = Optional.of(new NewPartitionReassignment(replicas));
    admin.alterPartitionReassignments(Map.of(partition, assignment)).all().get();
    try {
      admin.electLeaders(ElectionType.PREFERRED, Set.of(partition)).all().get();
    } catch (ExecutionException error) {
      if (!(error.getCause() instanceof ElectionNotNeededException)) throw error;
    }
  }

  private void quota(String clientId, Double bytesPerSecond) throws Exception {
    var entity = new ClientQuotaEntity(Map.of(ClientQuotaEntity.CLIENT_ID, clientId));
    var change = new ClientQuotaAlteration.Op("consumer_byte_rate", bytesPerSecond);
    admin.alterClientQuotas(List.of(new ClientQuotaAlteration(entity, List.of(change)))).all().get();
  }

  private void addProducer(String name, Map<String, String> settings) {
    // Only a flush sends, so the records between two flushes share a batch.
    var all = new HashMap<String, Object>(Map.of("linger.ms", 60_000, "batch.size", 512 << 10));
    all.put("bootstrap.servers", brokers);
    all.putAll(settings);
    var producer = new KafkaProducer<>(all, new ByteArraySerializer(), new ByteArraySerializer());
    if (settings.containsKey("transactional.id")) producer.initTransactions();
    producers.put(name, producer);
  }

  private void send(Producer<byte[], byte[]> producer, TopicPartition to, Scanner words) {
    Long timestamp = words.nextLong();
    byte[] key = bytes(words.next()), value = bytes(words.next());
    var record =
        new ProducerRecord<>(to.topic(), to.partition(), timestamp < 0 ? null : timestamp, key, value);
    while (words.hasNext()) {
      var name = new String(bytes(words.next()), StandardCharsets.UTF_8);
      record.headers().add(name, bytes(words.next()));
    }
    sent.add(producer.send(record));
  }

  private void flush(Producer<byte[], byte[]> producer) throws Exception {
    producer.flush();
    for (var result : sent) result.get();
    sent.clear();
  }

  private Consumer<byte[], byte[]> consumer(String isolation) {
    Map<String, Object> settings =
        Map.of(
            "bootstrap.servers", brokers,
            "isolation.level", isolation,
            "auto.offset.reset", "none",
            "fetch.max.wait.ms", 10);
    var bytes = new ByteArrayDeserializer();
    return consumers.computeIfAbsent(isolation, key -> new KafkaConsumer<>(settings, bytes, bytes));
  }

  private static long end(Consumer<byte[], byte[]> consumer, TopicPartition partition) {
    consumer.assign(List.of(partition));
    return consumer.endOffsets(List.of(partition)).get(partition);
  }

  private void read(Consumer<byte[], byte[]> consumer, TopicPartition partition, long from) {
    long end = end(consumer, partition), deadline = System.nanoTime() + 60_000_000_000L;
    consumer.seek(partition, from);
    while (consumer.position(partition) < end) {
      if (System.nanoTime() > deadline) throw new IllegalStateException(partition + " does not end");
      for (var record : consumer.poll(Duration.ofMillis(20))) {
        out.print(record.offset() + " " + record.timestamp());
        out.print(" " + text(record.key()) + " " + text(record.value()));
        for (var header : record.headers()) {
          out.print(" " + text(header.key().getBytes(StandardCharsets.UTF_8)));
          out.print(" " + text(header.value()));
        }
        out.println();
      }
    }
  }

  private static TopicPartition partition(Scanner words) {
    return new TopicPartition(words.next(), words.nextInt());
  }

  private static List<Integer> nodes(String list) {
    return Arrays.stream(list.split(",")).map(Integer::valueOf).toList();
  }

  private static Map<String, String> settings(Scanner words) {
    var settings = new HashMap<String, String>();
    while (words.hasNext()) settings.put(words.next(), words.next());
    return settings;
  }

  private static byte[] bytes(String text) {
    return text.equals("-") ? null : HEX.parseHex(text, 1, text.length());
  }

  private static String text(byte[] bytes) {
    return bytes == null ? "-" : "x" + HEX.formatHex(bytes);
  }
}

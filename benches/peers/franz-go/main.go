// Runs franz-go once, as a group consumer that only polls. It takes the run's configuration as
// JSON in its argument, and prints the sample as JSON.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"log"
	"os"
	"runtime/debug"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	if len(os.Args) != 2 {
		return errors.New("usage: franz-go-peer CONFIG_AS_JSON")
	}
	var m meter
	if err := json.Unmarshal([]byte(os.Args[1]), &m.config); err != nil {
		return err
	}
	// The live heap is only a few fetches, so by default the collector would run almost constantly.
	debug.SetGCPercent(400)
	if err := consume(&m); err != nil {
		return err
	}
	result, err := m.sample()
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(result)
}

func consume(m *meter) error {
	client, err := kgo.NewClient(
		kgo.SeedBrokers(strings.Split(m.config.Brokers, ",")...),
		kgo.ConsumerGroup(m.config.Group),
		kgo.ConsumeTopics(m.config.Topic),
		kgo.AutoCommitInterval(time.Second),
		kgo.FetchMaxWait(10*time.Millisecond),
		kgo.WithPools(new(pools)),
	)
	if err != nil {
		return err
	}
	defer client.Close()

	ctx := context.Background()
	readsValues := m.config.Work == "yield"
	for m.handled < m.config.Records {
		fetches := client.PollFetches(ctx)
		if err := fetches.Err(); err != nil {
			return err
		}
		fetches.EachRecord(func(record *kgo.Record) {
			if readsValues {
				m.read(record.Value)
			}
			m.count()
			record.Recycle()
		})
	}
	return client.CommitUncommittedOffsets(ctx)
}

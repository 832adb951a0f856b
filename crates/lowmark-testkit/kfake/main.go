// Runs franz-go's kfake on loopback until it is killed.
//
// Usage: kfake PORT[,PORT...] [KEY=VERSION...]
//
// Each port gets a broker. KEY=VERSION limits the request with that API key to that version.
package main

import (
	"fmt"
	"log"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kversion"
)

func main() {
	var ports []int
	for text := range strings.SplitSeq(os.Args[1], ",") {
		port, err := strconv.Atoi(text)
		if err != nil {
			log.Fatal(err)
		}
		ports = append(ports, port)
	}
	versions := kversion.Tip()
	for _, text := range os.Args[2:] {
		var key, version int16
		if _, err := fmt.Sscanf(text, "%d=%d", &key, &version); err != nil {
			log.Fatal(err)
		}
		versions.SetMaxKeyVersion(key, version)
	}
	// kfake listens on 127.0.0.1 only.
	cluster, err := kfake.NewCluster(
		kfake.Ports(ports...),
		kfake.MaxVersions(versions),
		kfake.GroupMinSessionTimeout(time.Second),
		kfake.WithLogger(kfake.BasicLogger(os.Stderr, kfake.LogLevelWarn)),
	)
	if err != nil {
		log.Fatal(err)
	}
	defer cluster.Close()
	fmt.Println("kfake serves", cluster.ListenAddrs())
	interrupts := make(chan os.Signal, 1)
	signal.Notify(interrupts, os.Interrupt)
	<-interrupts
}

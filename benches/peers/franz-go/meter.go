package main

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"
)

type runConfig struct {
	Brokers, Topic, Group, Work string
	// The run is timed from when From records have finished until To have.
	Records, From, To uint64
}

type counterSnapshot struct {
	at  time.Time
	cpu time.Duration
}

// meter counts records and measures the steady state, as meter.rs does. Only one goroutine uses it.
type meter struct {
	config     runConfig
	handled    uint64
	start, end counterSnapshot
	// The bytes that were read are kept, so that the compiler keeps the reads.
	sum byte
}

// read reads a byte in each cache line of a value.
func (m *meter) read(value []byte) {
	for at := 0; at < len(value); at += 64 {
		m.sum ^= value[at]
	}
}

func (m *meter) count() {
	m.handled++
	switch m.handled {
	case m.config.From:
		m.start = snapshot()
	case m.config.To:
		m.end = snapshot()
	}
}

func (m *meter) sample() (map[string]any, error) {
	if m.start.at.IsZero() || m.end.at.IsZero() {
		return nil, errors.New("it ended before its records did")
	}
	peak, err := peakKibibytes()
	if err != nil {
		return nil, err
	}
	seconds := m.end.at.Sub(m.start.at).Seconds()
	return map[string]any{
		"handled":        m.handled,
		"rate":           float64(m.config.To-m.config.From) / seconds,
		"busy_cores":     (m.end.cpu - m.start.cpu).Seconds() / seconds,
		"peak_mebibytes": peak / 1024,
	}, nil
}

func snapshot() counterSnapshot {
	var usage syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
		panic(err)
	}
	return counterSnapshot{time.Now(), time.Duration(usage.Utime.Nano() + usage.Stime.Nano())}
}

func peakKibibytes() (float64, error) {
	status, err := os.ReadFile("/proc/self/status")
	if err != nil {
		return 0, err
	}
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	var peak float64
	_, err = fmt.Sscan(rest, &peak)
	return peak, err
}

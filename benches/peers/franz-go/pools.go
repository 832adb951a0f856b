package main

import (
	"sync"

	"github.com/twmb/franz-go/pkg/kgo"
)

// pools lets franz-go reuse the records and the decompressed bytes of a batch.
type pools struct {
	records, bytes sync.Pool
}

var (
	_ kgo.PoolRecords         = (*pools)(nil)
	_ kgo.PoolDecompressBytes = (*pools)(nil)
)

func (p *pools) GetRecords(n int) []kgo.Record {
	if records, ok := p.records.Get().(*[]kgo.Record); ok && cap(*records) >= n {
		return (*records)[:n]
	}
	return make([]kgo.Record, n)
}

func (p *pools) PutRecords(records []kgo.Record) {
	p.records.Put(&records)
}

func (p *pools) GetDecompressBytes([]byte, kgo.CompressionCodecType) []byte {
	if bytes, ok := p.bytes.Get().(*[]byte); ok {
		return *bytes
	}
	// The benchmarks' batches hold at most 64 KiB of records.
	return make([]byte, 0, 72<<10)
}

func (p *pools) PutDecompressBytes(bytes []byte) {
	p.bytes.Put(&bytes)
}

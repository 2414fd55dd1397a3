// Command otlplogs runs the OpenTelemetry Collector's OTLP receiver on the given
// address, and prints each batch of logs that it accepts as one line of OTLP JSON.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"go.opentelemetry.io/collector/component/componenttest"
	"go.opentelemetry.io/collector/confmap"
	"go.opentelemetry.io/collector/consumer"
	"go.opentelemetry.io/collector/pdata/plog"
	"go.opentelemetry.io/collector/receiver/otlpreceiver"
	"go.opentelemetry.io/collector/receiver/receivertest"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func printLogs(_ context.Context, logs plog.Logs) error {
	_, err := fmt.Printf("%s\n", must((&plog.JSONMarshaler{}).MarshalLogs(logs)))
	return err
}

func main() {
	ctx, factory := context.Background(), otlpreceiver.NewFactory()
	config := factory.CreateDefaultConfig()
	given := confmap.NewFromStringMap(map[string]any{"protocols::http::endpoint": os.Args[1]})
	must(0, given.Unmarshal(config))
	settings := receivertest.NewNopSettings(factory.Type())
	receiver := must(factory.CreateLogs(ctx, settings, config, must(consumer.NewLogs(printLogs))))
	must(0, receiver.Start(ctx, componenttest.NewNopHost()))
	select {}
}

module tenure.dev/examples/go

go 1.19

require (
	google.golang.org/grpc v1.42.0 // New enough to retry without GRPC_GO_RETRY=on.
	tenure.dev/gen/go v0.0.0
)

replace tenure.dev/gen/go => ../../../gen/go

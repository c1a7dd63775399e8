# Read by scripts/generate-clients. The Python stubs come from scripts/generate.py.
version: v2
managed:
  enabled: true
  override:
    - file_option: go_package_prefix
      value: tenure.dev/gen/go
plugins:
  # JavaScript with declarations, so that the package needs no build step.
  - local: protoc-gen-es
    out: gen/ts
    opt: [target=js+dts, import_extension=js]
  - local: protoc-gen-go
    out: gen/go
    opt: paths=source_relative
  - local: protoc-gen-go-grpc
    out: gen/go
    opt: paths=source_relative

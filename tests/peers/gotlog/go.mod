module execproof.test/gotlog

go 1.23.0

require golang.org/x/mod v0.24.0

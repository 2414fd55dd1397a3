// Checks execproof's checkpoints and proofs with the code behind Go's checksum database.
// tests/anchoring/test_go_peer.py writes the evidence and names its file in EVIDENCE.
package gotlog

import (
	"encoding/json"
	"os"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

type evidence struct {
	Key    string
	Leaves [][]byte
	Trees  []struct {
		Note        string
		Inclusion   map[int64]tlog.RecordProof // by leaf index
		Consistency map[int64]tlog.TreeProof   // by the size of an earlier tree in this list
	}
}

func must(t *testing.T, what string, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%s: %v", what, err)
	}
}

func TestEvidence(t *testing.T) {
	var given evidence
	data, err := os.ReadFile(os.Getenv("EVIDENCE"))
	must(t, "evidence", err)
	must(t, "evidence", json.Unmarshal(data, &given))
	verifier, err := note.NewVerifier(given.Key)
	must(t, "key", err)

	roots, proofs := map[int64]tlog.Hash{}, 0
	for _, tree := range given.Trees {
		opened, err := note.Open([]byte(tree.Note), note.VerifierList(verifier))
		must(t, "checkpoint", err)
		lines := strings.Split(opened.Text, "\n") // tlog.ParseTree accepts only Go's own origin
		size, err := strconv.ParseInt(lines[1], 10, 64)
		must(t, "size", err)
		roots[size], err = tlog.ParseHash(lines[2])
		must(t, "root", err)

		for index, proof := range tree.Inclusion {
			leaf := tlog.RecordHash(given.Leaves[index])
			must(t, "inclusion", tlog.CheckRecord(proof, size, roots[size], index, leaf))
		}
		for old, proof := range tree.Consistency {
			must(t, "consistency", tlog.CheckTree(proof, size, roots[size], old, roots[old]))
		}
		proofs += len(tree.Inclusion) + len(tree.Consistency)
	}
	t.Logf("accepted %d checkpoints and %d proofs", len(roots), proofs)
}

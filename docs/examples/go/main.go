// Prompts a new session, prints its answers as they stream, and carries out its client tool.
//
//	go mod tidy
//	TENURE_ADDRESS=127.0.0.1:7441 TENURE_TOKEN=... go run . "How many words has this question?"
package main

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/local"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	pb "tenure.dev/gen/go/tenure/v1"
)

var countWords = &pb.ToolDefinition{
	Name:        "count_words",
	Description: "Count the words of a text.",
	Parameters:  `{"type": "object", "properties": {"text": {"type": "string"}}}`,
}

func main() {
	address, token := os.Getenv("TENURE_ADDRESS"), os.Getenv("TENURE_TOKEN")
	if address == "" || token == "" || len(os.Args) != 2 {
		log.Fatal("set TENURE_ADDRESS and TENURE_TOKEN, and give a prompt")
	}
	ctx := metadata.AppendToOutgoingContext(context.Background(), "authorization", "Bearer "+token)
	tenure := pb.NewSessionServiceClient(must(grpc.Dial(address,
		grpc.WithTransportCredentials(local.NewCredentials()), // Plain text, to loopback only.
		grpc.WithDefaultServiceConfig(pb.ServiceConfig))))

	// The service config repeats these calls, which ids of our own make safe.
	id, tools := newID(), &pb.ClientTools{Tools: []*pb.ToolDefinition{countWords}}
	must(tenure.CreateSession(ctx,
		&pb.CreateSessionRequest{SessionId: id, Directory: must(os.Getwd()), ClientTools: tools}))
	receipt := must(tenure.Prompt(ctx,
		&pb.PromptRequest{SessionId: id, InputId: newID(), Text: os.Args[1]}))

	c := conversation{tenure: tenure, id: id, afterSeq: receipt.Seq}
	err := c.follow(ctx)
	for ; isBroken(err); err = c.follow(ctx) {
		log.Print("trying again: ", err)
		time.Sleep(250 * time.Millisecond)
	}
	if err != nil {
		log.Fatal(err)
	}
}

// isBroken tells a lost connection, for which a balancer has several codes, from Tenure's refusal.
func isBroken(err error) bool {
	s, ofCall := status.FromError(err)
	return err != nil && ofCall && (s.Code() == codes.Unavailable || len(s.Details()) == 0)
}

type conversation struct {
	tenure   pb.SessionServiceClient
	id       string
	afterSeq int64 // The last event that is dealt with.
	printed  int   // How much of the open answer is on the screen.
}

// follow follows the session from where the last stream ended, until it stops.
func (c *conversation) follow(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.tenure.Watch(ctx)
	if err != nil {
		return err
	}
	// If these fail, Recv says why.
	stream.Send(&pb.WatchRequest{Follow: []*pb.Follow{{SessionId: c.id, AfterSeq: &c.afterSeq}}})
	stream.CloseSend()

	spelled := "" // Each stream spells the open answer from its start.
	for {
		frame, err := stream.Recv()
		if err != nil {
			return err
		}
		for _, update := range frame.Updates {
			if spelled += update.GetDelta().GetText(); len(spelled) > c.printed {
				fmt.Print(spelled[c.printed:])
				c.printed = len(spelled)
			}
			switch event := update.GetEvent().GetBody().(type) {
			case *pb.Event_AnswerEnded:
				if c.printed > 0 {
					fmt.Println()
				}
				spelled, c.printed = "", 0
			case *pb.Event_ToolDelegated:
				if err := c.answer(ctx, event.ToolDelegated.Call); err != nil {
					return err
				}
			case *pb.Event_StatusChanged:
				switch now := event.StatusChanged; now.Status {
				case pb.Status_STATUS_IDLE:
					return nil
				case pb.Status_STATUS_INTERRUPTED, pb.Status_STATUS_FAILED:
					return fmt.Errorf("%v %s", now.Status, now.Error.GetMessage())
				}
			}
			if event := update.GetEvent(); event != nil {
				c.afterSeq = event.Seq // Only now, so that a call whose result was lost comes again.
			}
		}
	}
}

// answer may get a call twice. A tool with side effects uses call.Id as its idempotency key.
func (c *conversation) answer(ctx context.Context, call *pb.PendingCall) error {
	if call.ChildId != "" {
		return nil // A subagent answers it.
	}
	result := &pb.SubmitToolResultRequest{SessionId: c.id, CallId: call.Id}
	var arguments struct{ Text *string }
	if json.Unmarshal([]byte(call.Arguments), &arguments) != nil || arguments.Text == nil {
		result.Error = "text must be a string"
	} else {
		result.Output = fmt.Sprint(len(strings.Fields(*arguments.Text)), " words")
	}
	_, err := c.tenure.SubmitToolResult(ctx, result)
	return err
}

func newID() string {
	id := make([]byte, 16)
	must(rand.Read(id))
	return fmt.Sprintf("%x", id)
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

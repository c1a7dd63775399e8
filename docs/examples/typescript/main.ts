// Prompts a new session, prints its answers as they stream, and carries out its client tool.
//
//   npm install
//   TENURE_ADDRESS=127.0.0.1:7441 TENURE_TOKEN=... npm start "How many words has this question?"

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { Code, ConnectError, createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import type { StatusChanged } from "@tenure/api/v1/event_pb";
import { type PendingCall, Status } from "@tenure/api/v1/session_pb";
import { SessionService } from "@tenure/api/v1/session_service_pb";

const { TENURE_ADDRESS: address, TENURE_TOKEN: token } = process.env;
const text = process.argv[2];
if (!address || !token || !text) {
  console.error("set TENURE_ADDRESS and TENURE_TOKEN, and give a prompt");
  process.exit(2);
}

const tenure = createClient(SessionService, createGrpcTransport({ baseUrl: `http://${address}` }));
const headers = { authorization: `Bearer ${token}` };
const unary = { headers, timeoutMs: 30_000 };

const countWords = {
  name: "count_words",
  description: "Count the words of a text.",
  parameters: JSON.stringify({ type: "object", properties: { text: { type: "string" } } }),
};

/** A call may come twice. A tool with side effects uses `call.id` as its idempotency key. */
function carryOut(call: PendingCall) {
  const { text } = JSON.parse(call.arguments);
  if (typeof text !== "string") return { error: "text must be a string" };
  return { output: `${text.match(/\S+/g)?.length ?? 0} words` };
}

/** Repeats `attempt` until it succeeds or Tenure refuses it. */
async function persist<T>(attempt: (signal: AbortSignal) => Promise<T>): Promise<T> {
  for (;;) {
    const done = new AbortController();
    try {
      return await attempt(done.signal);
    } catch (error) {
      if (!(error instanceof ConnectError)) throw error;
      // Connect has several codes for a lost connection, but only a server sends a status.
      if (error.code !== Code.Unavailable && error.metadata.has("grpc-status")) throw error;
      console.error(`trying again: ${error.message}`);
    } finally {
      done.abort(); // Leaving a `for await` does not end a stream.
    }
    await sleep(250);
  }
}

// With ids of our own, a call whose answer was lost is safe to repeat.
const sessionId = randomUUID();
const session = { sessionId, directory: process.cwd(), clientTools: { tools: [countWords] } };
const prompt = { sessionId, inputId: randomUUID(), text };
await persist(() => tenure.createSession(session, unary));
const receipt = await persist(() => tenure.prompt(prompt, unary));

let afterSeq = receipt.seq; // The last event that is dealt with.
let printed = 0; // How much of the open answer is on the screen.

/** Follows the session from where the last stream ended, until it stops. */
async function follow(signal: AbortSignal): Promise<StatusChanged> {
  async function* requests() {
    yield { follow: [{ sessionId, afterSeq }] };
  }
  let spelled = ""; // Each stream spells the open answer from its start.
  for await (const frame of tenure.watch(requests(), { headers, signal })) {
    for (const { body: update } of frame.updates) {
      if (update.case === "delta") {
        spelled += update.value.text;
        process.stdout.write(spelled.slice(printed));
        printed = Math.max(printed, spelled.length);
      }
      if (update.case !== "event") continue;

      const { seq, body: event } = update.value;
      if (event.case === "answerEnded") {
        if (printed) console.log();
        [spelled, printed] = ["", 0];
      } else if (event.case === "toolDelegated" && event.value.call?.childId === "") {
        const { call } = event.value;
        await tenure.submitToolResult({ sessionId, callId: call.id, ...carryOut(call) }, unary);
      } else if (event.case === "statusChanged") {
        const { status } = event.value;
        if ([Status.IDLE, Status.INTERRUPTED, Status.FAILED].includes(status)) return event.value;
      }
      afterSeq = seq; // Only now, so that a call whose result was lost comes again.
    }
  }
  throw new ConnectError("the stream ended", Code.Unavailable);
}

const { status, error } = await persist(follow);
if (status !== Status.IDLE) console.error(error?.message ?? "interrupted");
process.exitCode = status === Status.IDLE ? 0 : 1;

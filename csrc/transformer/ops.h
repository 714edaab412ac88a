// The arguments of every native op.
//
// zoo/ops/abi.py builds its ctypes structures from this file, so keep to its grammar: plain enums,
// and structs with one field a line, each an i64, a double, a pointer or an earlier struct.
// Matrices are dense and row-major. An optional pointer is null when absent.
#pragma once

typedef long long i64;

enum Op { OP_EMBED, OP_NORM, OP_ROPE_TABLE, OP_LINEAR, OP_QKV, OP_ATTENTION, OP_SAMPLE, OP_ADVANCE, OP_READ };
enum Dtype { FLOAT32, BFLOAT16, FLOAT16 };
enum NormKind { NORM_NONE, NORM_LAYER, NORM_RMS };
enum Activation { ACT_NONE, ACT_RELU, ACT_RELU2, ACT_SILU, ACT_GELU, ACT_GELU_TANH, ACT_QUICK_GELU };
enum RowStatus { ROW_RUNNING, ROW_FINISHED, ROW_INVALID };

// Activations, and the norm to apply while reading them.
struct Input {
  const void* data;  // [rows, width]
  i64 dtype;
  i64 rows;
  i64 width;
  i64 norm;
  const void* norm_weight;  // optional
  const void* norm_bias;    // optional
  i64 norm_dtype;
  double eps;
  float* normed;  // optional, CUDA only: a projection also writes the normed rows here
};

struct Projection {
  const void* weight;   // [features, input width]
  const void* bias;     // optional
  const void* product;  // optional [rows, features]: input x weight, where a library made it
  i64 features;
};

// The features of a projection that form the query, key or value heads.
struct Heads {
  Projection projection;
  i64 count;
  i64 first;   // the feature at which head 0 starts
  i64 stride;  // features from one head to the next
};

// Read through a pointer at run time, so that one recording serves any cache at any length.
struct CacheState {
  void* data;        // [layers, 2, sequences, kv_heads, capacity, head_dim]
  i64 layer_stride;  // in elements; 0 when nothing is kept and all layers share one slot
  i64 sequences;     // the batch that it holds. On a GPU a call may have more rows, to fill up a graph
  i64 capacity;
  const int* key_positions;  // optional [sequences, capacity]: -1 for padding, else the count of real keys before
  i64 past;                  // keys stored before this call
};

struct CacheLayer {
  const CacheState* state;
  i64 layer;
  i64 batch;
  i64 kv_heads;
  i64 head_dim;
};

struct EmbedArgs {
  i64 op;
  const i64* ids;
  i64 rows;
  const void* table;
  i64 dtype;
  i64 width;
  const float* residual;  // optional
  float* out;
};

struct NormArgs {
  i64 op;
  Input input;
  void* out;
  i64 out_dtype;
};

struct RopeTableArgs {
  i64 op;
  const i64* positions;
  i64 rows;
  const float* frequencies;
  i64 pairs;
  double scale;
  float* out;  // [rows, 2, pairs]: cosines, then sines
};

// out = activation(up) + residual, or activation(gate) * up + residual.
struct LinearArgs {
  i64 op;
  Input input;
  i64 dtype;
  Projection up;
  Projection gate;  // optional
  i64 activation;
  const float* residual;  // optional
  void* out;
  i64 out_dtype;
};

struct QkvArgs {
  i64 op;
  Input input;
  i64 dtype;
  Heads query;
  Heads key;
  Heads value;
  const float* rope;  // optional, as RopeTableArgs makes it
  CacheLayer cache;
  void* out;  // the queries: [rows, heads, head_dim]
};

struct AttentionArgs {
  i64 op;
  const void* query;  // [batch, tokens, heads, head_dim]
  i64 dtype;
  i64 tokens;
  i64 heads;
  CacheLayer cache;
  double scale;
  const float* slopes;     // optional: ALiBi
  i64 window;              // 0 for none
  i64 average_when_blind;  // a query that sees no key gets the mean of all values, not zeros
  void* out;
  i64 splits;       // CUDA only: the keys are shared out over this many blocks,
  float* partials;  // whose results meet here
};

// Read at run time too, so that other settings need no other recording.
struct SampleSettings {
  i64 greedy;
  double temperature;
  i64 top_k;  // 0 for none
  double top_p;
  double min_p;
  double penalty;
  i64 ban_stops;
  i64 pad;
};

struct SampleArgs {
  i64 op;
  const float* logits;  // [batch, vocab]
  i64 batch;
  i64 vocab;
  const SampleSettings* settings;
  const float* uniform;        // [batch], in [0, 1)
  const unsigned char* stops;  // [vocab]: 1 where a token ends its row
  unsigned char* seen;         // [batch, vocab]: 1 where the penalty applies; updated
  unsigned char* status;       // [batch] of RowStatus; updated
  i64* tokens;                 // [batch]
  float* scores;               // CUDA only: [batch, vocab] of working memory
};

struct AdvanceArgs {
  i64 op;
  i64* positions;
  i64 batch;
  CacheState* cache;
};

struct ReadArgs {
  i64 op;
  const float* data;
  i64 count;
  i64 streams;
  i64 prefetch_bytes;
  float* sums;  // one a thread
};

//! A sort that is much larger than its budget, beside a cache.

use std::sync::{Arc, Mutex};

use arrow::array::{AsArray, FixedSizeBinaryArray, RecordBatch, UInt64Array};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt64Type};
use datafusion_execution::config::SessionConfig;
use datafusion_execution::runtime_env::RuntimeEnvBuilder;
use datafusion_execution::{SendableRecordBatchStream, TaskContext};
use datafusion_physical_expr::expressions::col;
use datafusion_physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion_physical_plan::sorts::sort::SortExec;
use datafusion_physical_plan::stream::RecordBatchStreamAdapter;
use datafusion_physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion_physical_plan::{ExecutionPlan, execute_stream};
use futures::{StreamExt, stream};
use hetmem_datafusion::{BudgetPool, into_buffer, into_scalar_buffer};
use memory_core::prelude::*;
use memory_host::HostBackend;
use memory_pool::{Pool, TieredBuffer, Tiers};
use memory_telemetry::Budget;

use crate::{ENTRY, MIB, budget, cache, held_by, insert};

const LIMIT: usize = 16 * MIB;
const WORDS: usize = 31;
const ROW_BYTES: usize = 8 + 8 * WORDS;
const ROWS: usize = 8 * LIMIT / ROW_BYTES;
const BATCH_ROWS: usize = 1024;

/// An odd factor permutes the numbers below a power of two.
fn key_of(row: usize) -> u64 {
    (row as u64).wrapping_mul(0x9E37_79B9) % ROWS as u64
}

fn payload_of(key: u64) -> [u64; WORDS] {
    std::array::from_fn(|word| key << 8 | word as u64)
}

/// A cache that goes on taking entries while the query runs.
#[derive(Debug)]
struct BusyCache {
    tiers: Tiers,
    budget: Budget,
    entries: Mutex<Vec<(u8, TieredBuffer)>>,
    sizes: Mutex<Vec<usize>>,
}

impl BusyCache {
    fn insert(&self) {
        let mut entries = self.entries.lock().unwrap();
        let byte = entries.len() as u8;
        match insert(&self.tiers, byte) {
            Ok(entry) => entries.push((byte, entry)),
            // The sort may have the whole budget.
            Err(error) => assert_eq!(error.kind(), ErrorKind::OutOfMemory),
        }
        self.sizes
            .lock()
            .unwrap()
            .push(held_by(&self.budget, "cache"));
    }
}

/// Batches whose columns are blocks. The sort counts those that it keeps, so their pool has no budget.
#[derive(Clone, Debug)]
struct Source {
    schema: SchemaRef,
    pool: Memory<Pool>,
    cache: Arc<BusyCache>,
}

impl Source {
    fn batch(&self, first: usize) -> Result<RecordBatch, Error> {
        self.cache.insert();
        let keys: Vec<u64> = (first..first + BATCH_ROWS).map(key_of).collect();
        let payloads: Vec<u64> = keys.iter().copied().flat_map(payload_of).collect();
        let block_of = |values: &[u64]| {
            let mut block = self.pool.alloc_array::<u64>(values.len())?;
            block.write_at(0, values).map(|()| block)
        };
        let keys = UInt64Array::new(into_scalar_buffer(block_of(&keys)?)?, None);
        let payloads = into_buffer(block_of(&payloads)?)?;
        let payloads = FixedSizeBinaryArray::new(8 * WORDS as i32, payloads, None);
        Ok(RecordBatch::try_new(
            self.schema.clone(),
            vec![Arc::new(keys), Arc::new(payloads)],
        )
        .unwrap())
    }
}

impl PartitionStream for Source {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let source = self.clone();
        let batches = (0..ROWS)
            .step_by(BATCH_ROWS)
            .map(move |first| Ok(source.batch(first).unwrap()));
        Box::pin(RecordBatchStreamAdapter::new(
            self.schema.clone(),
            stream::iter(batches),
        ))
    }
}

fn sort_by_key(source: Source) -> Arc<SortExec> {
    let schema = source.schema.clone();
    let order = LexOrdering::new([PhysicalSortExpr::new_default(col("key", &schema).unwrap())]);
    let scan = StreamingTableExec::try_new(schema, vec![Arc::new(source)], None, [], false, None);
    Arc::new(SortExec::new(order.unwrap(), Arc::new(scan.unwrap())))
}

fn context(budget: &Budget) -> Arc<TaskContext> {
    let runtime = RuntimeEnvBuilder::new().with_memory_pool(Arc::new(BudgetPool::new(budget)));
    let config = SessionConfig::new()
        .with_batch_size(BATCH_ROWS)
        .with_sort_spill_reservation_bytes(2 * MIB);
    let context = TaskContext::default().with_session_config(config);
    Arc::new(context.with_runtime(runtime.build_arc().unwrap()))
}

#[test]
fn a_sort_of_eight_times_the_budget_finishes_within_it_while_a_cache_gives_way() {
    let budget = budget(LIMIT);
    let cache = Arc::new(BusyCache {
        tiers: cache(&budget),
        budget: budget.clone(),
        entries: Mutex::default(),
        sizes: Mutex::default(),
    });
    (0..LIMIT / ENTRY).for_each(|_| cache.insert());
    let full = held_by(&budget, "cache");
    assert!(
        full >= LIMIT * 7 / 8,
        "the cache starts with only {full} bytes"
    );
    cache.sizes.lock().unwrap().clear();

    let pool = Memory::new(Pool::new(HostBackend::new()).unwrap());
    let sort = sort_by_key(Source {
        schema: Arc::new(Schema::new(vec![
            Field::new("key", DataType::UInt64, false),
            Field::new(
                "payload",
                DataType::FixedSizeBinary(8 * WORDS as i32),
                false,
            ),
        ])),
        pool: pool.clone(),
        cache: cache.clone(),
    });
    let executor = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .build();
    let rows = executor.unwrap().block_on(async {
        let (mut batches, mut next) = (execute_stream(sort.clone(), context(&budget)).unwrap(), 0);
        while let Some(batch) = batches.next().await {
            let batch = batch.unwrap();
            let keys = batch.column(0).as_primitive::<UInt64Type>().values();
            for (&key, payload) in keys.iter().zip(batch.column(1).as_fixed_size_binary()) {
                assert_eq!(key, next);
                assert_eq!(payload.unwrap(), payload_of(key).as_bytes().unwrap());
                next += 1;
            }
            cache.insert();
        }
        next
    });

    let metrics = sort.metrics().unwrap();
    let (spills, spilled) = (
        metrics.spill_count().unwrap(),
        metrics.spilled_bytes().unwrap(),
    );
    let least = cache.sizes.lock().unwrap().iter().copied().min().unwrap();
    let peak = budget.peak_bytes() as usize;
    println!(
        "{rows} rows; {spills} spills of {spilled} bytes in all; the cache went from {full} bytes \
         down to {least}; the peak was {peak} of {LIMIT}"
    );
    assert_eq!(rows, ROWS as u64);
    assert!(spilled >= 7 * LIMIT && least <= full / 4 && peak <= LIMIT);
    assert_eq!(budget.held_bytes() as usize, held_by(&budget, "cache"));
    assert_eq!(pool.stats().live_bytes, 0);

    // The cache takes the room back, and each entry is either whole or reported as lost.
    (0..LIMIT / ENTRY).for_each(|_| cache.insert());
    assert!(held_by(&budget, "cache") >= full / 2);
    for (byte, entry) in cache.entries.lock().unwrap().iter() {
        match entry.read() {
            Ok(pin) => assert!(pin.as_bytes().unwrap() == [*byte; ENTRY]),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Discarded),
        }
    }
}

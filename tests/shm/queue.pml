/* A model of shm/native/queue.cpp for spin, with every access to shared memory as a step of its own.
 *
 * Safety: a get returns exactly the items committed at its positions, untorn, and the queue never overfills.
 * Progress: any process may be frozen for ever at any step, as by SIGSTOP or SIGKILL. No statement of a put or get
 * can block, and one that starts again asserts that another call has succeeded meanwhile. A put gives up only when
 * the queue is full, and a get only when it is empty.
 *
 * The model is sequentially consistent; ThreadSanitizer checks the memory ordering of the real code.
 * -DSHARED_RACK and -DUNCHECKED_GET each break the protocol, to show that the assertions can fail.
 */
#define CAPACITY 2
#define RACKS 2
#define TOTAL 4
#define AT(rack, position) ((rack - 1) * CAPACITY + (position) % CAPACITY)

byte head, head_rack, tail_hint;
byte cell_end[CAPACITY], cell_rack[CAPACITY];
byte slot_value[RACKS * CAPACITY];
bool slot_goes_on[RACKS * CAPACITY], leased[RACKS + 1];

/* What is true, for the assertions alone. */
byte committed[TOTAL], true_tail;

inline put(count, value) {
  if
#ifdef SHARED_RACK
  :: rack = 1
#else
  :: atomic { !leased[1] -> leased[1] = true; rack = 1 }
  :: atomic { !leased[2] -> leased[2] = true; rack = 2 }
#endif
  fi;
  do
  :: tail = tail_hint;
     do
     :: atomic { seen = cell_end[tail % CAPACITY];
          if :: seen <= tail -> assert(tail == true_tail); break :: else -> tail = seen fi }
     od;
     atomic { if
       :: tail + count > head + CAPACITY -> assert(true_tail + count > head + CAPACITY); break
       :: else fi }
     index = 0;
     do
     :: index < count ->
        slot_goes_on[AT(rack, tail + index)] = index + 1 < count;
        atomic { slot_value[AT(rack, tail + index)] = value + index; index++ }
     :: else -> break
     od;
     atomic { if
       :: cell_end[tail % CAPACITY] == seen ->
          assert(tail == true_tail && tail + count <= head + CAPACITY);
          cell_end[tail % CAPACITY] = tail + count; cell_rack[tail % CAPACITY] = rack;
          committed[tail] = value; committed[tail + count - 1] = value + count - 1;
          true_tail = tail + count; won = true
       :: else -> assert(true_tail > tail)
       fi }
     if :: won -> tail_hint = tail + count; break :: else fi
  od;
  atomic { leased[rack] = false; rack = 0; tail = 0; seen = 0; index = 0; won = false }
}

proctype producer(byte first; byte second; byte base) {
  byte rack, tail, seen, index; bool won;
  put(first, base);
  if :: second > 0 -> put(second, base + 5) :: else fi
}

proctype consumer(byte most; byte calls) {
  byte start, rack, count, got[CAPACITY]; bool goes_on;
  do
  :: calls == 0 -> break
  :: else ->
     atomic { start = head; rack = head_rack; count = 0 }
     do
     :: count == most -> break
     :: else ->
        atomic { if
          :: rack == 0 && cell_end[(start + count) % CAPACITY] <= start + count ->
             assert(count > 0 || true_tail == head); break
          :: rack == 0 && cell_end[(start + count) % CAPACITY] > start + count ->
             rack = cell_rack[(start + count) % CAPACITY]
          :: else
          fi }
        goes_on = slot_goes_on[AT(rack, start + count)];
        atomic { got[count] = slot_value[AT(rack, start + count)]; count++; rack = (goes_on -> rack : 0) }
     od;
     atomic {
       if
       :: count == 0 -> calls--
#ifdef UNCHECKED_GET
       :: count > 0 ->
#else
       :: count > 0 && head == start ->
#endif
          assert(got[0] == committed[head] && (count < 2 || got[1] == committed[head + 1]));
          head = start + count; head_rack = rack; calls--
       :: else -> assert(head > start)
       fi;
       start = 0; rack = 0; count = 0; got[0] = 0; got[1] = 0; goes_on = false }
  od
}

init {
  atomic { run producer(1, 1, 10); run producer(2, 0, 20); run consumer(1, 2); run consumer(2, 1) }
}

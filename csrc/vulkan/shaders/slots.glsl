// Finds the vectors of a batch, and their experts.

INPUT(4, uint, ids);
INPUT(6, uint, order); // from sort_slots.comp

// The vector or slot at a place in the batch, or NO_SLOT.
uint slot_at(uint place, bool is_sorted) {
  if (is_sorted)
    return order[BASE(6) + place];
  return place < a.vectors ? place : NO_SLOT;
}

// A slot's expert, counted from the launch's first. It is `id_count` or more if the launch has
// nothing to do for the slot.
uint expert_of(uint slot) {
  if (a.has_ids == 0)
    return 0;
  return slot == NO_SLOT ? a.id_count : ids[BASE(4) + 2 * slot] - a.first_id;
}

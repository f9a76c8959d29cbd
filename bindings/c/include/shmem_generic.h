/* OpenSHMEM's type-generic routines for C11. shmem.h includes it. */
#ifndef SHMEM_GENERIC_H
#define SHMEM_GENERIC_H

/* Selected for an unsupported type. It takes no arguments, so the call fails to compile. */
void symcoll_shmem_has_no_routine_for_this_type(void);

#define SYMCOLL_CASE(verb, name, T) T *: shmem##name##verb, const T *: shmem##name##verb,
#define SYMCOLL_CTX_CASE(verb, name, T) T *: shmem_ctx##name##verb, const T *: shmem_ctx##name##verb,
#define SYMCOLL_SELECT(pointer, set, X, verb) \
    _Generic((pointer), set(X, verb) default: symcoll_shmem_has_no_routine_for_this_type)

/* These select by the type of the first argument, of the one after a team, or of the first that is not a context. */
#define SYMCOLL_ON_FIRST(set, verb, first, ...) SYMCOLL_SELECT(first, set, SYMCOLL_CASE, verb)(first, __VA_ARGS__)
#define SYMCOLL_ON_TEAM(set, verb, team, dest, ...) SYMCOLL_SELECT(dest, set, SYMCOLL_CASE, verb)(team, dest, __VA_ARGS__)
#define SYMCOLL_ON_CTX(set, verb, ...) SYMCOLL_ON_EITHER(set, verb, __VA_ARGS__, 0)(__VA_ARGS__)
#define SYMCOLL_ON_EITHER(set, verb, first, second, ...) \
    _Generic((first), shmem_ctx_t: SYMCOLL_SELECT(second, set, SYMCOLL_CTX_CASE, verb), \
             default: SYMCOLL_SELECT(first, set, SYMCOLL_CASE, verb))

#define SYMCOLL_SIGNAL(verb, first, ...) _Generic((first), shmem_ctx_t: shmem_ctx##verb, default: shmem##verb)(first, __VA_ARGS__)
#define shmem_signal_set(...) SYMCOLL_SIGNAL(_signal_set, __VA_ARGS__)
#define shmem_signal_add(...) SYMCOLL_SIGNAL(_signal_add, __VA_ARGS__)

#define shmem_p(...) SYMCOLL_ON_CTX(SYMCOLL_RMA_DISTINCT, _p, __VA_ARGS__)
#define shmem_g(...) SYMCOLL_ON_CTX(SYMCOLL_RMA_DISTINCT, _g, __VA_ARGS__)
#define shmem_put(...) SYMCOLL_ON_CTX(SYMCOLL_RMA_DISTINCT, _put, __VA_ARGS__)
#define shmem_get(...) SYMCOLL_ON_CTX(SYMCOLL_RMA_DISTINCT, _get, __VA_ARGS__)
#define shmem_put_nbi(...) SYMCOLL_ON_CTX(SYMCOLL_RMA_DISTINCT, _put_nbi, __VA_ARGS__)
#define shmem_get_nbi(...) SYMCOLL_ON_CTX(SYMCOLL_RMA_DISTINCT, _get_nbi, __VA_ARGS__)
#define shmem_put_signal(...) SYMCOLL_ON_CTX(SYMCOLL_RMA_DISTINCT, _put_signal, __VA_ARGS__)
#define shmem_put_signal_nbi(...) SYMCOLL_ON_CTX(SYMCOLL_RMA_DISTINCT, _put_signal_nbi, __VA_ARGS__)
#define shmem_iput(...) SYMCOLL_ON_CTX(SYMCOLL_RMA_DISTINCT, _iput, __VA_ARGS__)
#define shmem_iget(...) SYMCOLL_ON_CTX(SYMCOLL_RMA_DISTINCT, _iget, __VA_ARGS__)
#define shmem_ibput(...) SYMCOLL_ON_CTX(SYMCOLL_RMA_DISTINCT, _ibput, __VA_ARGS__)
#define shmem_ibget(...) SYMCOLL_ON_CTX(SYMCOLL_RMA_DISTINCT, _ibget, __VA_ARGS__)

#define shmem_atomic_set(...) SYMCOLL_ON_CTX(SYMCOLL_EXTENDED_AMO_DISTINCT, _atomic_set, __VA_ARGS__)
#define shmem_atomic_swap(...) SYMCOLL_ON_CTX(SYMCOLL_EXTENDED_AMO_DISTINCT, _atomic_swap, __VA_ARGS__)
#define shmem_atomic_swap_nbi(...) SYMCOLL_ON_CTX(SYMCOLL_EXTENDED_AMO_DISTINCT, _atomic_swap_nbi, __VA_ARGS__)
#define shmem_atomic_fetch(...) SYMCOLL_ON_CTX(SYMCOLL_EXTENDED_AMO_DISTINCT, _atomic_fetch, __VA_ARGS__)
#define shmem_atomic_fetch_nbi(...) SYMCOLL_ON_CTX(SYMCOLL_EXTENDED_AMO_DISTINCT, _atomic_fetch_nbi, __VA_ARGS__)

#define shmem_atomic_add(...) SYMCOLL_ON_CTX(SYMCOLL_AMO_DISTINCT, _atomic_add, __VA_ARGS__)
#define shmem_atomic_fetch_add(...) SYMCOLL_ON_CTX(SYMCOLL_AMO_DISTINCT, _atomic_fetch_add, __VA_ARGS__)
#define shmem_atomic_fetch_add_nbi(...) SYMCOLL_ON_CTX(SYMCOLL_AMO_DISTINCT, _atomic_fetch_add_nbi, __VA_ARGS__)
#define shmem_atomic_inc(...) SYMCOLL_ON_CTX(SYMCOLL_AMO_DISTINCT, _atomic_inc, __VA_ARGS__)
#define shmem_atomic_fetch_inc(...) SYMCOLL_ON_CTX(SYMCOLL_AMO_DISTINCT, _atomic_fetch_inc, __VA_ARGS__)
#define shmem_atomic_fetch_inc_nbi(...) SYMCOLL_ON_CTX(SYMCOLL_AMO_DISTINCT, _atomic_fetch_inc_nbi, __VA_ARGS__)
#define shmem_atomic_compare_swap(...) SYMCOLL_ON_CTX(SYMCOLL_AMO_DISTINCT, _atomic_compare_swap, __VA_ARGS__)
#define shmem_atomic_compare_swap_nbi(...) SYMCOLL_ON_CTX(SYMCOLL_AMO_DISTINCT, _atomic_compare_swap_nbi, __VA_ARGS__)

#define shmem_atomic_and(...) SYMCOLL_ON_CTX(SYMCOLL_BITWISE_AMO_DISTINCT, _atomic_and, __VA_ARGS__)
#define shmem_atomic_fetch_and(...) SYMCOLL_ON_CTX(SYMCOLL_BITWISE_AMO_DISTINCT, _atomic_fetch_and, __VA_ARGS__)
#define shmem_atomic_fetch_and_nbi(...) SYMCOLL_ON_CTX(SYMCOLL_BITWISE_AMO_DISTINCT, _atomic_fetch_and_nbi, __VA_ARGS__)
#define shmem_atomic_or(...) SYMCOLL_ON_CTX(SYMCOLL_BITWISE_AMO_DISTINCT, _atomic_or, __VA_ARGS__)
#define shmem_atomic_fetch_or(...) SYMCOLL_ON_CTX(SYMCOLL_BITWISE_AMO_DISTINCT, _atomic_fetch_or, __VA_ARGS__)
#define shmem_atomic_fetch_or_nbi(...) SYMCOLL_ON_CTX(SYMCOLL_BITWISE_AMO_DISTINCT, _atomic_fetch_or_nbi, __VA_ARGS__)
#define shmem_atomic_xor(...) SYMCOLL_ON_CTX(SYMCOLL_BITWISE_AMO_DISTINCT, _atomic_xor, __VA_ARGS__)
#define shmem_atomic_fetch_xor(...) SYMCOLL_ON_CTX(SYMCOLL_BITWISE_AMO_DISTINCT, _atomic_fetch_xor, __VA_ARGS__)
#define shmem_atomic_fetch_xor_nbi(...) SYMCOLL_ON_CTX(SYMCOLL_BITWISE_AMO_DISTINCT, _atomic_fetch_xor_nbi, __VA_ARGS__)

#define shmem_wait_until(...) SYMCOLL_ON_FIRST(SYMCOLL_AMO_DISTINCT, _wait_until, __VA_ARGS__)
#define shmem_wait_until_all(...) SYMCOLL_ON_FIRST(SYMCOLL_AMO_DISTINCT, _wait_until_all, __VA_ARGS__)
#define shmem_wait_until_any(...) SYMCOLL_ON_FIRST(SYMCOLL_AMO_DISTINCT, _wait_until_any, __VA_ARGS__)
#define shmem_wait_until_some(...) SYMCOLL_ON_FIRST(SYMCOLL_AMO_DISTINCT, _wait_until_some, __VA_ARGS__)
#define shmem_wait_until_all_vector(...) SYMCOLL_ON_FIRST(SYMCOLL_AMO_DISTINCT, _wait_until_all_vector, __VA_ARGS__)
#define shmem_wait_until_any_vector(...) SYMCOLL_ON_FIRST(SYMCOLL_AMO_DISTINCT, _wait_until_any_vector, __VA_ARGS__)
#define shmem_wait_until_some_vector(...) SYMCOLL_ON_FIRST(SYMCOLL_AMO_DISTINCT, _wait_until_some_vector, __VA_ARGS__)
#define shmem_test(...) SYMCOLL_ON_FIRST(SYMCOLL_AMO_DISTINCT, _test, __VA_ARGS__)
#define shmem_test_all(...) SYMCOLL_ON_FIRST(SYMCOLL_AMO_DISTINCT, _test_all, __VA_ARGS__)
#define shmem_test_any(...) SYMCOLL_ON_FIRST(SYMCOLL_AMO_DISTINCT, _test_any, __VA_ARGS__)
#define shmem_test_some(...) SYMCOLL_ON_FIRST(SYMCOLL_AMO_DISTINCT, _test_some, __VA_ARGS__)
#define shmem_test_all_vector(...) SYMCOLL_ON_FIRST(SYMCOLL_AMO_DISTINCT, _test_all_vector, __VA_ARGS__)
#define shmem_test_any_vector(...) SYMCOLL_ON_FIRST(SYMCOLL_AMO_DISTINCT, _test_any_vector, __VA_ARGS__)
#define shmem_test_some_vector(...) SYMCOLL_ON_FIRST(SYMCOLL_AMO_DISTINCT, _test_some_vector, __VA_ARGS__)

#define shmem_broadcast(...) SYMCOLL_ON_TEAM(SYMCOLL_RMA_DISTINCT, _broadcast, __VA_ARGS__)
#define shmem_collect(...) SYMCOLL_ON_TEAM(SYMCOLL_RMA_DISTINCT, _collect, __VA_ARGS__)
#define shmem_fcollect(...) SYMCOLL_ON_TEAM(SYMCOLL_RMA_DISTINCT, _fcollect, __VA_ARGS__)
#define shmem_alltoall(...) SYMCOLL_ON_TEAM(SYMCOLL_RMA_DISTINCT, _alltoall, __VA_ARGS__)
#define shmem_alltoalls(...) SYMCOLL_ON_TEAM(SYMCOLL_RMA_DISTINCT, _alltoalls, __VA_ARGS__)
#define shmem_min_reduce(...) SYMCOLL_ON_TEAM(SYMCOLL_RMA_DISTINCT, _min_reduce, __VA_ARGS__)
#define shmem_max_reduce(...) SYMCOLL_ON_TEAM(SYMCOLL_RMA_DISTINCT, _max_reduce, __VA_ARGS__)

#define shmem_sum_reduce(...) SYMCOLL_ON_TEAM(SYMCOLL_ARITHMETIC_DISTINCT, _sum_reduce, __VA_ARGS__)
#define shmem_prod_reduce(...) SYMCOLL_ON_TEAM(SYMCOLL_ARITHMETIC_DISTINCT, _prod_reduce, __VA_ARGS__)
#define shmem_sum_inscan(...) SYMCOLL_ON_TEAM(SYMCOLL_ARITHMETIC_DISTINCT, _sum_inscan, __VA_ARGS__)
#define shmem_sum_exscan(...) SYMCOLL_ON_TEAM(SYMCOLL_ARITHMETIC_DISTINCT, _sum_exscan, __VA_ARGS__)

#define shmem_and_reduce(...) SYMCOLL_ON_TEAM(SYMCOLL_BITWISE_DISTINCT, _and_reduce, __VA_ARGS__)
#define shmem_or_reduce(...) SYMCOLL_ON_TEAM(SYMCOLL_BITWISE_DISTINCT, _or_reduce, __VA_ARGS__)
#define shmem_xor_reduce(...) SYMCOLL_ON_TEAM(SYMCOLL_BITWISE_DISTINCT, _xor_reduce, __VA_ARGS__)

#endif

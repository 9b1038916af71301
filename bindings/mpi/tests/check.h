/* What the tests share. Each is a function that every rank of one job runs. */
#ifndef CHECK_H
#define CHECK_H

#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../src/functions.h"

#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define WORLD MPI_COMM_WORLD

/* MPICH 4.0 loses the string of an added error code, and its reduce crashes in place at any root
 * but 0. */
#if defined(MPICH_NUMVERSION) && MPICH_NUMVERSION / 100000 == 400
#define IS_OLD_MPICH true
#else
#define IS_OLD_MPICH false
#endif

extern int rank, size;
/* What a test is trying, for a failure to print. */
extern char trying[200];

_Noreturn void fail(const char *file, int line, const char *condition);

void test_collectives(void), test_arithmetic(void), test_datatypes(void), test_passing_on(void);
void test_completion(void), test_persistent(void), test_progress(void), test_background(void);
void test_constructors(void), test_many(void), test_unused(void), test_orders(void);
void test_threads(void), test_finalize(void);
void test_errors(void), test_refusals(void), test_fatal(void), test_abort(void), test_huge(void);

#endif
